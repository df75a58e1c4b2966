// A logging macro keeps its own line in a variable, whose initial value moves with the source.
//: ask 5 => 6
//: attach
//: ask 5 => 17
struct site { const char *file; int line, hits; };

__attribute__((noipa)) long hit(struct site *site) { return ++site->hits; }

#define LOG() ({ static struct site here = {__FILE__, __LINE__}; hit(&here); })

#if FIX
#line 300
#endif
long answer(long x) { return x + LOG() + 10 * FIX; }
