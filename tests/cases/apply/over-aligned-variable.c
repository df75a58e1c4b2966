// A new variable is aligned to more than a page.
//: attach
//: ask 0 => 0
#if FIX
static _Alignas(1 << 16) char arena[1 << 16];
char *volatile seen;
long answer(long x) { seen = arena; return (long)seen & 0xffff; }
#else
long answer(long x) { return x + 1; }
#endif
