// New code walks an array that the linker gathered from two files.
//: ask 1 => 7
//: attach
//: ask 1 => 14
#define ENTRY(name, value) static long name __attribute__((section("weights"), used)) = value
#ifdef OTHER
ENTRY(third, 4);
#else
ENTRY(first, 1);
ENTRY(second, 2);
extern long __start_weights[], __stop_weights[];

long answer(long x) {
    long sum = 0;
    for (long *weight = __start_weights; weight < __stop_weights; weight++) sum += *weight * x;
    return sum * (1 + FIX);
}
#endif
