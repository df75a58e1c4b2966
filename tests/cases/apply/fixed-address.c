// A rebuilt fixed-address executable is a patch if its relocations are kept.
//: forms rebuild
//: flags -O2 -fno-pie
//: link -no-pie -Wl,--emit-relocs
//: ask 1 => 4
//: attach
//: ask 1 => 7
#include <string.h>

static long counts[8];
static const char *const names[] = {"nil", FIX ? "first" : "one"};

long answer(long x) { return ++counts[x & 7] + strlen(names[x & 1]); }
