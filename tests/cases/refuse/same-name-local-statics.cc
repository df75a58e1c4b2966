// C++ numbers a function's statics of one name (`_0`, `_1`); a new one in an earlier block renumbers the others.
//: ask 5 => 5
//: ask -7 => -7
//: refuse naming count several
extern "C" long answer(long x)
{
#if FIX
    if (x == 0) {
        static long count;
        return ++count;
    }
#endif
    if (x > 0) {
        static long count;
        return count += x;
    } else {
        static long count;
        return count += x;
    }
}
