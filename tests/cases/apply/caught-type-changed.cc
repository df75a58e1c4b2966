// The instructions stay; only the exception table names another type.
//: ask 0 => 2
//: attach
//: ask 0 => 1
#include <stdexcept>

__attribute__((noipa)) void fail() { throw std::range_error("range"); }

__attribute__((noipa)) long attempt()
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
