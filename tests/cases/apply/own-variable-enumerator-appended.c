// The second version appends an enumerator to the type of a variable that the first one added.
//: attach 1
//: ask 1 => 1
//: attach 2
//: ask 0 => 1
//: ask 2 => 2
#if FIX
enum mode { OFF, ON,
#if FIX == 2
    AUTO
#endif
} mode;
long answer(long x) { if (x && x <= FIX) mode = x; return mode; }
#else
long answer(long x) { return x; }
#endif
