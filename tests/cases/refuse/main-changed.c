//: refuse naming main --skip
//: attach --skip main
//: ask 5 => 15
#include <stdio.h>

__attribute__((noipa)) int compute(int x) { return x * (2 + FIX); }

int main(void)
{
    int x;
    for (puts("ready"); !fflush(stdout) && scanf("%d", &x) == 1;)
        printf("%d\n", compute(x) + 100 * FIX);
}
