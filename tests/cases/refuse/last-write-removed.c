// With its last store gone, the compiler takes `limit` for a constant, and the live value would be lost.
//: ask -20 => 0
//: ask 50 => 20
//: refuse naming limit
static long limit = 10;

long answer(long x)
{
    if (x < 0) {
#if !FIX
        limit = -x;
#endif
        return 0;
    }
    return x < limit ? x : limit;
}
