// A call is parked in the cold part of the patch's function, to which only a jump table leads.
//: attach
//: ask 1 => 2
//: begin-detach
//: sleep 0.5
//: ask 2 => 0
//: end
//: ask 0 => 1
#include <pthread.h>
#include <semaphore.h>

static sem_t go, inside;
static pthread_t parked;
static volatile long error, sink;

__attribute__((noipa)) long decode(long x) { return x - 1 - FIX; }

__attribute__((noipa, cold)) void park(void)
{
    sem_post(&inside);
    while (sem_wait(&go)) {}
}

__attribute__((noipa)) void encode(long x)
{
    switch (x) {
    case 0: sink = 3; break;
    case 1: sink += 5; break;
    case 2: sink ^= 7; break;
    case 3: sink *= 9; break;
    case 4: sink -= 11; break;
    case 5: park(), error = decode(x + 1 + FIX) - x; break;
    }
}

static void *round_trip(void *unused)
{
    encode(5);
    return unused;
}

long answer(long x)
{
    if (x == 1) {
        pthread_create(&parked, NULL, round_trip, NULL);
        while (sem_wait(&inside)) {}
    }
    if (x != 2)
        return -decode(0);
    sem_post(&go);
    pthread_join(parked, NULL);
    return error;
}
