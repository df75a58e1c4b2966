// The second version fills a new table from a helper of the constructor that also makes an inherited variable.
//: attach 1
//: ask 0 => 3
//: refuse 2 naming name table
//: ask 0 => 3
#include <string>
#if FIX
std::string name(3, 'x');
#endif
#if FIX == 2
static long table[4];
__attribute__((noinline)) static bool fill() { for (long &n : table) n = name.size() + 4; return true; }
static struct Filler { Filler() { fill(); } } filler;
#endif
extern "C" long answer(long x)
{
#if FIX == 2
    return name.size() + table[x & 3];
#elif FIX
    return name.size() + x;
#else
    return x;
#endif
}
