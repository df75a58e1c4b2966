// The fix is beside a function's static, whose initialiser is as it was.
//: ask 1 => 32
//: attach
//: ask 1 => 135
#include <string>

__attribute__((noipa)) long bonus(long x) { return 100 * x; }

extern "C" long answer(long x)
{
    static std::string banner(30, '=');
    banner += '-';
#if FIX
    if (x > 0)
        x += bonus(x) + 2;
#endif
    return x + banner.size();
}
