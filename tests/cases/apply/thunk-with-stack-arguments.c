// An old caller keeps floats and integers in scratch registers across a call that passes arguments on the stack.
//: forms part
//: ask 2 => 78
//: attach
//: ask 2 => 82
#include <stdio.h>

#ifndef PART
static
#endif
__attribute__((noinline, noclone)) long leaf(long a, long b, long c, long d, long e, long f, long g)
{
    char text[64];
    return a + b + c + d + e + f + g + (FIX ? snprintf(text, sizeof text, "%.2f", g * 1.0) : 0);
}

#ifndef PART
static volatile double half = 0.5;
static volatile long n = 7;

long answer(long x)
{
    double kept = half * 100;
    long y = leaf(x, n - 5, n - 4, n - 3, n - 2, n - 1, n - 1);
    return y + kept;
}
#endif
