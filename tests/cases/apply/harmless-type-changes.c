// Renamed parameters and typedefs, added const, an appended enumerator and another compiler change no layout.
//: needs clang
//: forms unit
//: patch-cc clang -gdwarf-4
//: ask 2 => 12
//: attach
//: ask 2 => 13
enum colour { RED, GREEN,
#if FIX
    BLUE,
#endif
};
struct point { long x; unsigned long y; enum colour colour : 4; struct point *next; };

#if FIX
typedef long distance;
__attribute__((noinline)) distance span(const struct point *origin) { return origin->x + origin->y + 1; }
#else
__attribute__((noipa)) long span(struct point *p) { return p->x + p->y; }
#endif

long answer(long x) { return span(&(struct point){x, 10, GREEN, 0}); }
