// `main` has the same numbers as before, in other places, and its callee changes too.
//: refuse naming main --skip
#include <stdio.h>

long calls;

__attribute__((noinline)) long clamp(long x, long low, long high)
{
#if FIX
    if (x < 0)
        fputs("negative\n", stderr);
#endif
    return x < low ? low : x > high ? high : x;
}

int main(void)
{
    long x;
    for (puts("ready"); !fflush(stdout) && scanf("%ld", &x) == 1; calls++)
        printf("%ld\n", clamp(x, FIX ? 10 : 90, FIX ? 90 : 10));
}
