// Without relocations, the addresses in a fixed-address executable cannot be told from numbers.
//: forms rebuild
//: flags -O2 -fno-pie
//: link -no-pie
//: refuse naming --emit-relocs
long answer(long x) { return x + FIX; }
