// The changed string lies just past the table that points to it, where an end pointer might.
//: cc clang
//: needs clang
//: flags -O2 -fno-pie
//: link -no-pie -Wl,--emit-relocs
//: forms rebuild
//: ask 1 => 3
//: attach
//: ask 1 => 5
#include <string.h>

static const char *const names[] = {"nil", FIX ? "first" : "one"};

long answer(long x) { return strlen(names[x & 1]); }
