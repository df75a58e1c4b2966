// The start-up code has the same numbers as before, in other places.
//: refuse naming range --keep-values
struct Range {
    __attribute__((noipa)) Range(long low, long high) : low(low), high(high) {}
    long low, high;
};

static Range range(FIX ? 10 : 90, FIX ? 90 : 10);

extern "C" long answer(long x) { return x + range.low + FIX; }
