// The untouched worker differs by PIC alone. It could return, so only the process shows that it does not.
//: forms unit
//: attach --timeout 200ms
//: ask 5 => 6
#include <pthread.h>
#include <unistd.h>

volatile long ticks, stopping;

static void *tick(void *unused)
{
    for (; !stopping; ticks++)
        usleep(1000);
    return unused;
}

void start(void)
{
    pthread_create(&(pthread_t){0}, NULL, tick, NULL);
    while (!ticks) {}
}

long answer(long x) { return x + FIX; }
