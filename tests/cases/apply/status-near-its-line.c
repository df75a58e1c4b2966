// The status changes by as much as its line does.
//: ask 1 => 404
//: attach
//: ask 1 => 405
static __attribute__((noipa)) long reply(int status) { return status; }
#if FIX
#line 398
#else
#line 399
#endif
long answer(long x) { return x * reply(404 + FIX); }
