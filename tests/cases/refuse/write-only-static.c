// Nothing read `last`, so the compiler dropped it and its stores: the value that the fix wants was never kept.
//: ask 5 => 5
//: refuse naming last --keep-values
//: attach --keep-values
//: ask 0 => 0
static long last;

long answer(long x)
{
#if FIX
    if (x == 0)
        return last;
#endif
    last = x;
    return x;
}
