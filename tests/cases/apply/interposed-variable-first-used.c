// Only the executable has used the library's variable so far, and its copy is the one that counts.
//: module libcase.so
//: link -DMAIN case.c
//: ask 1 => 1
//: attach
//: ask 1 => 41
#ifdef MAIN
extern long bonus;
void start(void) { bonus = 40; }
#else
long bonus;
long answer(long x) { return x + FIX * bonus; }
#endif
