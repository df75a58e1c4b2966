//: ask 5 => 10
//: attach
//: ask 5 => 17
__attribute__((noipa)) long scale(long x) { return x * 2; }
#if FIX
__attribute__((noipa)) long scale(double x) { return x * 1.5; }
extern "C" long answer(long x) { return scale(x) + scale(x * 1.0); }
#else
extern "C" long answer(long x) { return scale(x); }
#endif
