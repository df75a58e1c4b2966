// The byte before the `lea` for the whole block is 0x66, as the padding of the `lea` for one variable is.
//: module libcase.so
//: forms rebuild
//: flags -O2 -fno-toplevel-reorder
//: ask 1 => 206
//: refuse naming thread-local added
static __thread long sum;
#if FIX
static __thread long added;
#endif
static __thread long bits;

long answer(long x)
{
    long y = x + 0x66;
#if FIX
    added ^= y;
#endif
    return (sum += y) + (bits ^= y);
}
