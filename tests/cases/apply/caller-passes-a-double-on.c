// record() never names xmm0, yet keeps its argument there while the old count() runs.
//: forms part
//: ask 3 => 3
//: attach
//: ask 4 => 7
#include <stdio.h>

extern long calls;

#ifndef PART
static
#endif
__attribute__((noinline)) void count(void)
{
#if FIX
    char text[64];
    calls += snprintf(text, sizeof text, "%f", calls * 0.37);
#else
    calls++;
#endif
}

#ifndef PART
long calls;
static double total;

__attribute__((noipa)) void add(double x) { total += x; }
__attribute__((noipa)) void record(double x) { count(), add(x); }
void (*volatile recorder)(double) = record;
long answer(long x) { return recorder(x), total; }
#endif
