// The file's only constructed variable gives way to one with a new name, so its constructor repeats nothing.
//: ask 1 => 6
//: attach
//: ask 1 => 31
#include <iostream>
#include <string>

#if FIX
#define banner wide_banner
#endif
static std::string banner(FIX ? 30 : 5, '=');

extern "C" long answer(long x) { return x + banner.size(); }
