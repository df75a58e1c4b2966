// Threads spend their whole time asleep inside a replaced function, between calls of another.
//: cycles 5
//: attach
//: ask 1 => 2
//: ask 0 => 0
#include <pthread.h>
#include <unistd.h>

static _Atomic long mixed;

__attribute__((noipa)) long inner(void) { return 1 + FIX; }

__attribute__((noipa)) long outer(void)
{
    long before = inner();
    usleep(3000);
    return before + inner() - 2 * (1 + FIX);
}

static void *work(void *unused)
{
    for (;;)
        mixed += outer() != 0;
    return unused;
}

void start(void)
{
    for (int i = 0; i < 8; i++)
        pthread_create(&(pthread_t){0}, NULL, work, NULL);
}

long answer(long x) { return x ? inner() : mixed; }
