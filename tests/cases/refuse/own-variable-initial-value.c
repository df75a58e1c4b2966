// The second version of a patch changes the initial value of a variable that the first one added.
//: attach 1
//: ask 50 => 10
//: refuse 2 naming limit
//: ask 50 => 10
//: attach 2 --keep-values
//: ask 50 => 10
#if FIX
long limit = FIX == 1 ? 10 : 20;
#endif
long answer(long x)
{
#if FIX
    if (x > limit) return limit;
#endif
    return x;
}
