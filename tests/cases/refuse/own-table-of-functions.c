// The second version fixes a function that only a table of the first version leads to.
//: attach 1
//: ask 0 => 11
//: refuse 2 naming first
//: ask 0 => 11
#if FIX
static long first(long x) { return x + 10 + FIX; }
static long second(long x) { return -x; }
struct command { const char *name; long (*run)(long); long calls; } commands[] = {{"first", first}, {"second", second}};
long answer(long x) { commands[x & 1].calls++; return commands[x & 1].run(x); }
#else
long answer(long x) { return x; }
#endif
