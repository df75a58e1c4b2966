// A live std::function gets its lambda's new body, and keeps what it captured.
//: ask 5 => 1015
//: attach
//: ask 5 => 1020
#include <functional>

static std::function<long(long)> first, second;
static volatile long base = 1000;

extern "C" void start()
{
    first = [from = base](long x) { return from + x * (3 + FIX); };
    second = [from = base](long x) { return from - x; };
}

extern "C" long answer(long x) { return x < 0 ? second(x) : first(x); }
