// answer() calls a clone that is specialised for its constant argument.
//: forms part
//: refuse naming weigh answer
#ifndef PART
static
#endif
__attribute__((noinline)) long weigh(long mass, long factor) { return mass * factor + FIX; }

#ifndef PART
long answer(long x) { return weigh(x, 7) + weigh(x + 1, 7); }
#endif
