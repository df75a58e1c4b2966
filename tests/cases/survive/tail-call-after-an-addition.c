// encode() ends in `jmp *%rax`, and the instructions above it, of another path, add to rax.
//: cycles 30
//: ask 0 => 0
#include <pthread.h>

static _Atomic long mixed;

__attribute__((noipa)) long decode(long x) { return x - 1 - FIX; }
long (*hook)(long) = decode;

__attribute__((noipa)) long encode(long x, long *bias)
{
    for (volatile int i = 0; i < 200; i++) {}
    x += 1 + FIX;
    if (__builtin_expect(hook != 0, 0))
        return hook(x);
    return bias[0] + bias[1] + x;
}

static void *spin(void *unused)
{
    for (;;)
        if (encode(5, unused) != 5)
            mixed++;
    return unused;
}

void start(void)
{
    for (int i = 0; i < 2; i++)
        pthread_create(&(pthread_t){0}, NULL, spin, NULL);
}

long answer(long x) { return x ? decode(x) : mixed; }
