// The fix reads and writes libc variables that the running executable has no copy of.
//: ask 3 => 3
//: attach
//: ask 3 => 4
//: ask 3 => 7
#include <unistd.h>

long answer(long x) { return FIX ? optind += x : x; }
