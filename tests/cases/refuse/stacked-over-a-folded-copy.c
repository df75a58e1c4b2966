// The first patch has a function built in with no trace but DW_AT_inline, and a second patch replaces it.
//: forms unit
//: attach 1 as one.so
//: ask 1 => 122
//: shell echo 'long tens(long x) { return x + 20; }' > two.c && gcc -g -O2 -shared -fPIC two.c -o two.so && { $HOTFIX attach --pid $PID two.so; test $? = 3; }
static long tens(long x) { return x + 10; }
long (*volatile rate)(long) = tens;
#if FIX
static inline long helper(long x) { return tens(x) + 100; }
long answer(long x) { return helper(x) + rate(x); }
#else
long answer(long x) { return rate(x); }
#endif
