// Lambdas that swap their bodies look just like lambdas that trade places, and live std::functions hold them.
//: ask 5 => 15105
//: refuse naming lambda position
#include <functional>

static std::function<long(long)> first, second;

extern "C" void start()
{
    first = [](long x) { return FIX ? x + 100 : x * 3; };
    second = [](long x) { return FIX ? x * 3 : x + 100; };
}

extern "C" long answer(long x) { return 1000 * first(x) + second(x); }
