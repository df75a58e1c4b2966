// The only copy of the fixed function that runs is inside main.
//: forms part unit rebuild
//: refuse naming main
#include <stdio.h>

int compute(int x) { return x * (2 + FIX); }

#ifndef PART
int main(void)
{
    int x;
    for (puts("ready"); !fflush(stdout) && scanf("%d", &x) == 1;)
        printf("%d\n", compute(x));
}
#endif
