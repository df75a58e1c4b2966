//: refuse naming depth thread-local
#if FIX
__thread long depth;
#endif

long answer(long x)
{
#if FIX
    x += depth++;
#endif
    return x;
}
