// The descriptor for the start of the block is just like that for its first variable, which stays where it was.
//: module libcase.so
//: forms rebuild
//: flags -O2 -mtls-dialect=gnu2 -fno-toplevel-reorder
//: ask 1 => 11
//: refuse naming thread-local added
static __thread long ones;
#if FIX
static __thread long added;
#endif
static __thread long tens;

long answer(long x)
{
#if FIX
    x += added++;
#endif
    return (ones += x) + (tens += 10 * x);
}
