// Versions of a patch set up and tear down one variable. With the same hooks, the second takes over as it is.
//: attach 1
//: ask 1 => 1
//: attach 2
//: ask 1 => 3
//: refuse 3 naming hotfix_on_detach
//: ask 1 => 5
//: detach
//: ask 1 => 1
//: attach 3
//: ask 1 => 3
#include <stdlib.h>

long teardowns;

#if FIX
long *table;
int hotfix_on_attach(const char *arg) { return !(table = calloc(FIX < 3 ? 16 : 32, sizeof *table)); }
void hotfix_on_detach(void) { free(table), table = NULL, teardowns++; }
long answer(long x) { return table[x] += FIX; }
#else
long answer(long x) { return teardowns; }
#endif
