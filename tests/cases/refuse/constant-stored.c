// Start-up code stored the table's address in the heap.
//: refuse naming prices start
#include <stdlib.h>

static const long prices[] = {10, 20 + FIX};
static const long **volatile shop;

void start(void) { *(shop = malloc(sizeof *shop)) = prices; }

long answer(long x) { return (*shop)[x & 1]; }
