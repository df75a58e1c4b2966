// The variable exists already, so its new initialiser would never run.
//: refuse naming limit --keep-values
//: attach --keep-values
//: ask 0 => 1
__attribute__((noipa)) long configured() { return 20; }

long limit = FIX ? configured() : 0;

extern "C" long answer(long x) { return x + limit + FIX; }
