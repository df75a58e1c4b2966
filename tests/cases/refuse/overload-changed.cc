// A changed parameter makes a new symbol, and callers in other files would keep the old one.
//: forms part unit rebuild
//: refuse naming scale signature
#if FIX
__attribute__((noipa)) long scale(double x) { return x * 3; }
#else
__attribute__((noipa)) long scale(long x) { return x * 2; }
#endif
#ifndef PART
extern "C" long answer(long x) { return scale(x); }
#endif
