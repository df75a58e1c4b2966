// The fixed function ends in a two-byte jump to its unchanged neighbour.
//: flags -Os -fno-toplevel-reorder
//: ask 1 => 4
//: attach
//: ask 1 => 7
static long calls;

static __attribute__((noipa)) long twice(long x) { return 2 * x + calls++; }

long answer(long x) { return twice(x + 1 + FIX); }
