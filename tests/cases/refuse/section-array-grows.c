// The array that the linker gathers gets another entry.
//: ask 1 => 3
//: refuse naming weights
#define ENTRY(name, value) static long name __attribute__((section("weights"), used)) = value
ENTRY(first, 1);
ENTRY(second, 2);
#if FIX
ENTRY(third, 4);
#endif
extern long __start_weights[], __stop_weights[];

long answer(long x) {
    long sum = FIX;
    for (long *weight = __start_weights; weight < __stop_weights; weight++) sum += *weight * x;
    return sum;
}
