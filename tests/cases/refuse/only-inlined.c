// The part fixes a function that exists only inside a caller which it leaves out.
//: forms part
//: refuse naming clamp height
#ifndef PART
static
#endif
long clamp(long x) { return x > 50 + FIX ? 50 + FIX : x; }

__attribute__((noipa)) long width(long x) { return clamp(x) + FIX; }

#ifndef PART
__attribute__((noipa)) long height(long x) { return clamp(x); }
long answer(long x) { return width(x) + height(x); }
#endif
