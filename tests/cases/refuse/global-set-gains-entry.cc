// The set is constructed already, so it would never get its new entry.
//: refuse naming blocked --keep-values
#include <set>
#include <string>

static std::set<std::string> blocked = {
    "root",
    "admin",
#if FIX
    "guest",
#endif
};

extern "C" long answer(long x) { return x + blocked.size() + FIX; }
