// The variable is constructed already, so its new argument would never be used.
//: refuse naming banner --keep-values
//: attach --keep-values
//: ask 0 => 31
#include <string>

static std::string banner(FIX ? 40 : 30, '=');

extern "C" long answer(long x) { return x + banner.size() + FIX; }
