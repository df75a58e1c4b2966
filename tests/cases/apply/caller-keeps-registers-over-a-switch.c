// The first entry of leaf's jump table leads to its cold part. It is still no tail call through a pointer.
//: forms part
//: ask 3 => 101
//: attach
//: ask 3 => 104
#include <stdio.h>

extern long cells[8];

#ifndef PART
static
#endif
__attribute__((noinline)) long leaf(long x)
{
#if FIX
    char text[64];
    return x + snprintf(text, sizeof text, "%ld%ld%ld%ld", x, x, x, x) + cells[0];
#else
    switch (x) {
    case 1: return cells[0];
    case 2: return cells[1] + 1;
    case 3: return cells[2] * 3 + 4;
    case 4: return cells[3] - 4;
    case 5: return cells[4] ^ 5;
    default: __builtin_trap();
    }
#endif
}

#ifndef PART
long cells[8];
static volatile long a = 2, b = 3, c = 5, d = 7;

long answer(long x)
{
    long p = a * x, q = b * x, r = c * x, s = d * x;
    long y = leaf(x);
    return y + p * q + r + s + 7;
}
#endif
