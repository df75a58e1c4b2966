// With its last store gone, the compiler takes a function's static for a constant.
//: ask -20 => 0
//: refuse naming limit --keep-values
long answer(long x)
{
    static long limit = 10;
    if (x < 0) {
#if !FIX
        limit = -x;
#endif
        return 0;
    }
    return x < limit ? x : limit;
}
