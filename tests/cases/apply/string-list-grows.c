// What changes lies after the string's first NUL.
//: ask 0 => 2
//: attach
//: ask 0 => 3
#include <string.h>

static __attribute__((noipa)) long count(const char *list) { return *list ? 1 + count(list + strlen(list) + 1) : 0; }

long answer(long x) { return x + count(FIX ? "gzip\0deflate\0zstandard\0" : "gzip\0deflate\0"); }
