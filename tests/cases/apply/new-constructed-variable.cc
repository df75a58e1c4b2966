// The file's only constructed variable is new, so its constructor runs.
//: ask 1 => 1
//: attach
//: ask 1 => 31
#include <string>

#if FIX
static std::string banner(30, '=');
#else
static const struct { long size() const { return 0; } } banner;
#endif

extern "C" long answer(long x) { return x + banner.size(); }
