// A loop's limit lies far past its array, inside whatever the linker put there.
//: forms rebuild
//: flags -O2 -fno-pie -fno-toplevel-reorder
//: link -no-pie -Wl,--emit-relocs
//: ask 1 => 4
//: attach
//: ask 1 => 18
struct record { char name[1000]; long hits; char rest[40]; } records[4];
#if FIX
char added[64];
#endif
char other[4096];

static __attribute__((noipa)) long add(long *to, long x) { return *to += x; }

long answer(long x) {
    long sum = 0;
    for (int i = 0; i < 4; i++) sum += add(&records[i].hits, x);
    return sum + 10 * FIX;
}
