//: refuse naming banner static
#include <string>

static std::string history(5, '.');
#if FIX
static std::string banner(30, '=');
#else
static const struct { long size() const { return 0; } } banner;
#endif

extern "C" long answer(long x) { return x + banner.size() + history.size(); }
