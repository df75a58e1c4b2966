//: attach --only tens
//: ask 0 => 21
//: detach
//: attach --skip tens
//: ask 0 => 12
__attribute__((noipa)) long tens(long x) { return x + (FIX ? 20 : 10); }
__attribute__((noipa)) long ones(long x) { return x + (FIX ? 2 : 1); }

long answer(long x) { return tens(x) + ones(x); }
