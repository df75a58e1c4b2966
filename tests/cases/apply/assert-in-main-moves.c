// main() differs in its registers, and in the line and file that its assert names.
//: ask 5 => 5 10
//: attach
//: ask 5 => 5 15
#include <assert.h>
#include <stdio.h>

__attribute__((noinline)) int compute(int x)
{
    if (FIX)
        fprintf(stderr, "computing %d\n", x);
    return x * (2 + FIX);
}

#if FIX
#line 90 "src/moved.c"
#endif
int main(void)
{
    int x;
    for (puts("ready"); !fflush(stdout) && scanf("%d", &x) == 1;) {
        assert(x < 1000);
        printf("%d %d\n", x, compute(x));
    }
}
