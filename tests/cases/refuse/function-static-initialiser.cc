// The static is constructed already, so its new argument would never be used.
//: ask 0 => 30
//: refuse naming banner --keep-values
//: attach --keep-values
//: ask 0 => 30
#include <string>

extern "C" long answer(long x)
{
    static std::string banner(FIX ? 40 : 30, '=');
    return x + banner.size();
}
