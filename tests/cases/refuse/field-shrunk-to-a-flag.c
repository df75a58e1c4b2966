// LLVM splits the static into its fields, and then shrinks one of them.
//: needs clang
//: cc clang
//: ask 1 => 6
//: refuse 1 naming state flag
//: attach 2
//: ask 0 => 7
static struct { long sum; int level; } state;

long answer(long x)
{
    if (x == 1)
        state.level = FIX == 1 ? 7 : 5;
    return (state.sum += x) + state.level + (FIX == 2);
}
