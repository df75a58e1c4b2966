// A lambda's static has the lambda's number in its name, and a new lambda takes that number.
//: ask 5 => 5
//: ask -7 => -7
//: refuse naming count several
extern "C" long answer(long x)
{
#if FIX
    auto zero = [](long) { static long count; return ++count; };
    if (x == 0)
        return zero(x);
#endif
    auto up = [](long x) { static long count; return count += x; };
    auto down = [](long x) { static long count; return count += x; };
    return x > 0 ? up(x) : down(x);
}
