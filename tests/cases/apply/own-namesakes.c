// The second version adds a static with the name of one that the first added in another file.
//: forms rebuild
//: attach 1
//: ask 0 => 1
//: ask 0 => 2
//: attach 2
//: ask 0 => 103
#ifdef OTHER
#if FIX
static long count;
long other(long x) { return ++count; }
#else
long other(long x) { return x; }
#endif
#else
long other(long x);
#if FIX == 2
static long count;
long answer(long x) { return other(x) + 100 * ++count; }
#else
long answer(long x) { return other(x); }
#endif
#endif
