// The first patch's new helper has a function built in, which a second patch replaces.
//: forms unit
//: attach 1 as one.so
//: ask 1 => 120
//: shell echo 'long tens(long x) { return x + 20; }' > two.c && gcc -g -O2 -shared -fPIC two.c -o two.so && { $HOTFIX attach --pid $PID two.so; test $? = 3; }
static long tens(long x) { return x / 7 + 10; }
long (*volatile rate)(long) = tens;
#if FIX
static __attribute__((noinline)) long helper(long x) { return tens(x) + 100; }
long answer(long x) { return helper(x) + rate(x); }
#else
long answer(long x) { return rate(x); }
#endif
