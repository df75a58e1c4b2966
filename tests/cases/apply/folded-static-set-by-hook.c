// Nothing wrote `limit`, so the module has no such variable, and no value is lost.
//: ask 50 => 10
//: attach
//: ask 50 => 20
static long limit = 10;

#if FIX
int hotfix_on_attach(void)
{
    limit = 20;
    return 0;
}
#endif

long answer(long x) { return x < limit ? x : limit; }
