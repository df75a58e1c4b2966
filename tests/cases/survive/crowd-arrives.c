// While hotfix waits for one call, far more threads start and pass the gates than it has made room for.
//: forms rebuild
//: sleep 0.05
//: begin-attach
//: sleep 0.5
//: ask 1 => 0
//: end
//: ask 2 => 0
//: ask 0 => 2
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

static sem_t go, started;
static _Atomic long mixed;

__attribute__((noipa)) long inner(void) { return 1 + FIX; }

__attribute__((noipa)) long outer(sem_t *wait)
{
    while (wait && sem_wait(wait)) {}
    return inner() - (1 + FIX);
}

static void *call(void *wait)
{
    mixed += outer(wait) != 0;
    sem_post(&started);
    for (;; sleep(1))
        mixed += outer(NULL) != 0;
}

void start(void) { pthread_create(&(pthread_t){0}, NULL, call, &go); }

long answer(long x)
{
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    for (int i = 0; x == 1 && i < 600; i++) {
        pthread_create(&(pthread_t){0}, &small, call, NULL);
        while (sem_wait(&started)) {}
    }
    sem_post(&go);
    return x ? mixed : inner();
}
