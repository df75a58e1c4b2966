// The same with clang, whose slots for caught types have no symbols.
//: cc clang++
//: needs clang
//: ask 0 => 2
//: attach
//: ask 0 => 1
#include <stdexcept>

__attribute__((noinline)) void fail() { throw std::range_error("range"); }

__attribute__((noinline)) long attempt()
{
    try {
        fail();
#if FIX
    } catch (const std::runtime_error &) {
#else
    } catch (const std::logic_error &) {
#endif
        return 1;
    }
    return 0;
}

extern "C" long answer(long)
{
    try {
        return attempt();
    } catch (...) {
        return 2;
    }
}
