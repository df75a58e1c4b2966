// LLVM keeps a static that takes two values as one bit, and only the code knows which values those are.
//: needs clang
//: cc clang
//: ask 1 => 6
//: refuse 1 naming level flag
//: refuse 2 --keep-values naming level flag
//: attach 3
//: ask 0 => 6
static int level = FIX == 2 ? 3 : 2;

long answer(long x)
{
    if (x == 1)
        level = FIX == 1 ? 7 : 5;
    return x + level + (FIX == 3);
}
