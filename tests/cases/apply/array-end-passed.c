// New code passes an array's end to a helper, and a new variable now starts there.
//: flags -O2 -fno-toplevel-reorder
//: ask 1 => 1
//: attach
//: ask 2 => 1003
static long cells[8];
#if FIX
static volatile long added[4];
#endif
static volatile long after[8];

__attribute__((noipa)) long sum(const long *from, const long *to)
{
    long total = 0;
    while (from != to)
        total += *from++;
    return total;
}

long answer(long x)
{
    after[0]++;
    cells[x & 7] = x;
#if FIX
    added[1] = 1000;
    return sum(cells, cells + 8) + added[1];
#else
    return cells[x & 7];
#endif
}
