// A new variable lies at the end of an array that the same function loops over, and both addresses are used.
//: flags -O2 -fno-toplevel-reorder
//: ask 1 => 8
//: attach
//: ask 1 => 116
//: ask 1 => 224
static volatile long cells[8];
#if FIX
static long added;
#endif
static volatile long after[8];

__attribute__((noipa)) long bump(long *counter) { return *counter += 100; }

long answer(long x)
{
    long total = 0;
    after[0]++;
    for (volatile long *cell = cells; cell != cells + 8; cell++)
        total += *cell += x;
#if FIX
    total += bump(&added);
#endif
    return total;
}
