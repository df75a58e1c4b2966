// The target uses musl.
//: needs musl-gcc
//: cc musl-gcc
//: ask 1 => 1
//: attach
//: ask 1 => 102
//: detach
//: ask 1 => 3
static long calls;

long answer(long x) { return (calls += x) + 100 * FIX; }
