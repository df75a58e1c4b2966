// The executable has its own copy of the library's variable, which is the one that counts.
//: module libcase.so
//: link -DMAIN case.c
//: ask 1 => 41
//: attach
//: ask 1 => 142
#ifdef MAIN
extern long total;
void start(void) { total = 40; }
#else
long total;
long answer(long x) { return (total += x) + 100 * FIX; }
#endif
