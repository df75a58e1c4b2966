// The second version adds a static with the name of one that the first added in another file.
//: forms rebuild
//: attach 1
//: ask 0 => 1
//: ask 0 => 2
//: attach 2
//: ask 0 => 103
#ifdef OTHER
static long count;
long other(long x) { return FIX ? ++count : x; }
#else
static long count;
long other(long x);
long answer(long x) { return other(x) + (FIX == 2 ? 100 * ++count : 0); }
#endif
