// The second version changes a struct that the first one added, and hung on an existing `void *`.
//: attach 1
//: ask 0 => 1
//: ask 0 => 2
//: refuse 2 naming extra
//: ask 0 => 3
#include <stdlib.h>
struct connection { void *user; } connection;
#if FIX
struct extra {
#if FIX == 2
    long last;
#endif
    long calls;
};
long answer(long x)
{
    struct extra *extra = connection.user ? connection.user : (connection.user = calloc(1, sizeof *extra));
    return ++extra->calls;
}
#else
long answer(long x) { return x + !!connection.user; }
#endif
