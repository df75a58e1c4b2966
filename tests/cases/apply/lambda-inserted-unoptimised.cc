// A new lambda renumbers the one that a live std::function holds. Unoptimised, it is behind several wrappers that all look alike.
//: flags -O0
//: forms rebuild
//: ask 5 => 15
//: attach
//: ask 5 => 115
#include <functional>

static std::function<long(long)> held, extra;

__attribute__((noipa)) void prepare(bool first)
{
#if FIX
    extra = [](long x) { return x + 95; };
#endif
    if (first)
        held = [](long x) { return x * 3; };
}

extern "C" void start() { prepare(true); }

extern "C" long answer(long x)
{
    prepare(false);
    return held(x) + (extra ? extra(x) : 0);
}
