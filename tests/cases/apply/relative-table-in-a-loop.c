// clang stores a table of strings as distances, and a loop walks it by a byte offset.
//: cc clang
//: needs clang
//: ask 0 => 15
//: attach
//: ask 0 => 18
#include <string.h>

static volatile long lengths[4];

__attribute__((noinline)) void note(long index, const char *name) { lengths[index] = strlen(name); }

long answer(long count)
{
    static const char *const names[] = {"zero", "one", "two", FIX ? "thirteen" : "three"};
    long total = 0;
#pragma nounroll
    for (long i = count; i < 4; i++)
        note(i, names[i]), total += lengths[i];
    return total;
}
