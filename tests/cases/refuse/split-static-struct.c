// LLVM splits a private struct into `totals.0` and `totals.1`: the fields in use, which differ between the builds.
//: needs clang
//: cc clang
//: ask 5 => 1005
//: refuse naming totals
static struct { long errors, calls, sum; } totals;

long answer(long x)
{
#if FIX
    totals.errors += x < 0;
    return 1000 * ++totals.calls + totals.errors;
#else
    totals.sum += x;
    return 1000 * ++totals.calls + totals.sum;
#endif
}
