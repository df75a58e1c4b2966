// The target has its own pid namespace, an empty root and no privileges.
//: needs root
//: launch unshare --pid --mount --fork --kill-child ./target
//: prepare mkdir empty
//: ask 5 => 5
//: attach
//: ask 5 => 6
//: detach
//: ask 5 => 5
#include <stdlib.h>
#include <unistd.h>

void start(void)
{
    if (chroot("empty") || chdir("/") || setgid(65534) || setuid(65534))
        abort();
}

long answer(long x) { return x + FIX; }
