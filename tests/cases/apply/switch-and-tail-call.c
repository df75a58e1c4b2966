// One of the new leaf's two indirect jumps is a switch, and the other a call that overwrites every register.
//: forms part
//: ask 3 => 101
//: attach
//: ask 3 => 104
#include <stdio.h>

extern long cells[8], (*measure)(long);

#ifndef PART
static
#endif
__attribute__((noinline)) long leaf(long x)
{
#if FIX
    switch (x) {
    case 0: return cells[0];
    case 1: return cells[1] + 1;
    case 2: return cells[2] * 3;
    case 3: return measure(x);
    case 4: return cells[3] - 4;
    case 5: return cells[4] ^ 5;
    }
#endif
    return x + 1;
}

#ifndef PART
static long print(long x)
{
    char text[64];
    return x + snprintf(text, sizeof text, "%ld%ld%ld%ld", x, x, x, x);
}

long cells[8], (*measure)(long) = print;
static volatile long a = 2, b = 3, c = 5, d = 7;

long answer(long x)
{
    long p = a * x, q = b * x, r = c * x, s = d * x;
    __asm__ volatile("" : "+r"(p), "+r"(q), "+r"(r), "+r"(s));
    long y = leaf(x);
    return y + p * q + r + s + 7;
}
#endif
