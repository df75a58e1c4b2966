// Private thread-locals are reached by offsets that the code has built in.
//: ask 1 => 21
//: attach
//: ask 1 => 1042
static __thread long ones, tens = 10;

long answer(long x) { return (ones += x) + (tens += 10 * x) + (FIX ? 1000 + 10 : 0); }
