// With its last store gone, the compiler moves `limits` to read-only data, and the live values would be lost.
//: ask -20 => 0
//: ask 0 => 20
//: refuse naming limits
static long limits[4] = { 10, 11, 17, 13 };

long answer(long x)
{
    if (x < 0) {
#if !FIX
        limits[-x % 4] = -x;
#endif
        return 0;
    }
    return limits[x % 4];
}
