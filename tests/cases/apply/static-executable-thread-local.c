// A static executable has no `__tls_get_addr` for the patch to call.
//: forms unit
//: link -static
//: ask 1 => 1
//: attach
//: ask 1 => 102
__thread long seen;

long answer(long x) { return (seen += x) + 100 * FIX; }
