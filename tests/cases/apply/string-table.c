// One string changes behind a table of pointers; clang stores such a table as distances.
//: ask 2 => 5
//: attach
//: ask 2 => 6
//: ask 1 => 3
#include <string.h>

__attribute__((noinline)) const char *name(long x)
{
    switch (x) {
    case 0: return "zero";
    case 1: return "one";
    case 2: return FIX ? "double" : "twice";
    case 3: return "three";
    case 4: return "four";
    }
    return "many";
}

static const char *(*volatile lookup)(long) = name;

long answer(long x) { return strlen(lookup(x)); }
