// The second version fixes a function that the first one added, and whose address the process has stored.
//: attach 1
//: ask 5 => 10
//: refuse 2 naming scaled --keep-values
//: ask 5 => 10
long (*handler)(long);
#if FIX
static long scaled(long x) { return x * (1 + FIX); }
#endif
long answer(long x)
{
#if FIX
    if (!handler) handler = scaled;
#endif
    return handler ? handler(x) : x;
}
