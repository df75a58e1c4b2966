// Code that uses TLS descriptors finds the start of the block by one, and adds offsets of its own.
//: module libcase.so
//: flags -O2 -mtls-dialect=gnu2
//: ask 3 => 134
//: attach
//: ask 3 => 180
static __thread long ones, tens = 1;

long answer(long x) { return (ones += x) + (tens += 10 * x) + 100 + 13 * FIX; }
