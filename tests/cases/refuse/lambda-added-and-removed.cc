// One lambda comes and another goes. They are as many as before, yet the new one is no version of the held one.
//: ask 5 => 15105
//: refuse naming lambda position
#include <functional>

static std::function<long(long)> added, kept, removed;

extern "C" void start()
{
#if FIX
    added = [](long x) { return -x; };
#endif
    kept = [](long x) { return x * 3; };
#if !FIX
    removed = [](long x) { return x + 100; };
#endif
}

extern "C" long answer(long x) { return 1000 * kept(x) + (removed ? removed(x) : 0) + (added ? added(x) : 0); }
