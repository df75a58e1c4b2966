// A number that happens to follow its line is a change all the same.
//: forms rebuild
//: ask 0 => 10
//: attach
//: ask 0 => 11
__attribute__((noipa)) long same(long x) { return x; }

#if FIX
#line 11
long answer(long x) { return same(11) + x; }
#else
#line 10
long answer(long x) { return same(10) + x; }
#endif
