// A new function static is constructed at first use, and the file's old variables are not constructed again.
//: ask 1 => 1
//: attach
//: ask 1 => 12
//: ask 2 => 23
#include <iostream>
#include <set>
#include <vector>

static std::vector<long> history;

extern "C" long answer(long x)
{
    history.push_back(x);
#if FIX
    static std::set<long> seen;
    seen.insert(x);
    return 10 * seen.size() + history.size();
#else
    return history.size();
#endif
}
