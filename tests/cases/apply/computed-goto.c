// A table of label addresses follows its function.
//: ask 1 => 20
//: attach
//: ask 1 => 21
//: ask 0 => 10
long answer(long x)
{
    static const void *const labels[] = {&&zero, &&one, &&two};
    static volatile long ten = 10;
    goto *labels[x % 3];
zero:
    return ten;
one:
    return 2 * ten + FIX;
two:
    return 3 * ten;
}
