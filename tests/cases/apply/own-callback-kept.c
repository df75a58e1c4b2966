// The first version stores a function of its own. The second moves it, with its constants, and leaves it as it is.
//: attach 1
//: ask 5 => 16
//: attach 2
//: ask 5 => 18
#include <stdio.h>

long (*handler)(long);

#if FIX == 2
__attribute__((noipa)) static long two(double x) { return snprintf(NULL, 0, "%.0f and so on", x * 0.7) - 8; }
#else
#define two(x) FIX
#endif

#if FIX
static const char *const formats[] = {"%.1f", "%.2f"};
static long scaled(long x) { return x * 2 + snprintf(NULL, 0, formats[x & 1], x * 2.5); }
#endif

long answer(long x)
{
#if FIX
    if (!handler)
        handler = scaled;
#endif
    return (handler ? handler(x) : x) + two(x);
}
