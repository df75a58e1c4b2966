// A function's static becomes a plain local, and a table becomes const. The optimiser has dropped neither.
//: ask 1 => 11
//: ask 1 => 22
//: attach
//: ask 1 => 11
__attribute__((noipa)) long pick(const long *table, long x) { return table[x % 2]; }

#if FIX
const
#endif
static long steps[2] = { 10, 11 };

long answer(long x)
{
#if FIX
    long sum = 0;
#else
    static long sum = 0;
#endif
    sum += pick(steps, x);
    return sum;
}
