// Threads never leave a function that has a jump table, which must not be taken for a tail call.
//: cycles 5
//: attach
//: ask 1 => 2
//: ask 0 => 0
#include <pthread.h>

static _Atomic long mixed;

__attribute__((noipa)) long inner(void) { return 1 + FIX; }

__attribute__((noipa)) long outer(void)
{
    long sum = 0;
    for (volatile int i = 0; i < 60000; i++)
        switch (i % 6) {
        case 0: sum += inner(); break;
        case 1: sum -= 1 + FIX; break;
        case 2: sum += 7; break;
        case 3: sum ^= 1; break;
        case 4: sum ^= inner() - FIX; break;
        case 5: sum -= 7; break;
        }
    return sum;
}

static void *spin(void *unused)
{
    for (;;)
        mixed += outer() != 0;
    return unused;
}

void start(void)
{
    for (int i = 0; i < 2; i++)
        pthread_create(&(pthread_t){0}, NULL, spin, NULL);
}

long answer(long x) { return x ? inner() : mixed; }
