//: forms rebuild
//: refuse naming another program
#include <stdio.h>

#if FIX
__attribute__((noipa)) int parse(void) { return 1; }
__attribute__((noipa)) int render(void) { return 2; }
int main(void) { return parse() + render(); }
#else
__attribute__((noipa)) int serve(void) { return getchar(); }
int main(void)
{
    for (puts("ready"); !fflush(stdout) && serve() != EOF;) {}
}
#endif
