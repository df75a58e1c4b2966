// The same in a shared library, which has its own block.
//: module libcase.so
//: ask 1 => 121
//: attach
//: ask 1 => 1232
static __thread long ones, tens = 10;
__thread long hundreds;

long answer(long x) { return (ones += x) + (tens += 10 * x) + (hundreds += 100 * x) + 1000 * FIX; }
