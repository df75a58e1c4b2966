// A function's statics of one name keep their values, though a new lambda of another function renumbers them.
//: needs clang
//: cc clang++
//: flags -O0
//: ask 5 => 5
//: ask -7 => -7
//: attach
//: ask 5 => 110
//: ask -7 => -14
static long bonus()
{
#if FIX
    return [] { return 100; }();
#else
    return 0;
#endif
}

extern "C" long answer(long x)
{
    auto up = [](long x) { static long count; return count += x; };
    auto down = [](long x) { static long count; return count += x; };
    return x > 0 ? up(x) + bonus() : down(x);
}
