/* A target that measures, from the inside, what patching it costs.
 *
 *   stall 0    one client thread calls work() in a loop
 *   stall N    the client hands each call to the next of N sleeping workers
 *
 * Commands on stdin, one answer line each:
 *   gap    "<ns> <step>": the client's longest wait for one call since the
 *          last `gap`, and work(0) as the client last saw it
 *   calls  nanoseconds per call of work(), best of 20 batches
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

long work(long x);

static long workers;
static sem_t *requests, reply;
static atomic_long longest_gap, last_step;

static long now_ns(clockid_t clock)
{
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}

static void take(sem_t *sem)
{
    while (sem_wait(sem) != 0) {}
}

static void *worker(void *request)
{
    for (;;) {
        take(request);
        last_step = work(0);
        sem_post(&reply);
    }
    return NULL;
}

static void *client(void *unused)
{
    long before = now_ns(CLOCK_MONOTONIC);
    for (long i = 0;; i++) {
        if (workers == 0) {
            last_step = work(0);
        } else {
            sem_post(&requests[i % workers]);
            take(&reply);
        }
        long after = now_ns(CLOCK_MONOTONIC);
        if (after - before > longest_gap)
            longest_gap = after - before;
        before = after;
    }
    return unused;
}

static double ns_per_call(void)
{
    enum { BATCH = 200000 };
    double best = 1e18;
    for (int batch = 0; batch < 20; batch++) {
        long x = 0, start = now_ns(CLOCK_THREAD_CPUTIME_ID);
        for (int i = 0; i < BATCH; i++)
            x = work(x);
        double each = (double)(now_ns(CLOCK_THREAD_CPUTIME_ID) - start) / BATCH;
        if (each < best)
            best = each;
    }
    return best;
}

int main(int argc, char **argv)
{
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    workers = argc > 1 ? atol(argv[1]) : 0;
    requests = calloc(workers + 1, sizeof *requests);
    sem_init(&reply, 0, 0);

    pthread_t thread;
    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 256 << 10);
    for (long i = 0; i < workers; i++) {
        sem_init(&requests[i], 0, 0);
        if (pthread_create(&thread, &small_stack, worker, &requests[i]) != 0)
            return 1;
    }
    pthread_create(&thread, NULL, client, NULL);

    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    char line[64];
    while (fgets(line, sizeof line, stdin)) {
        if (strcmp(line, "gap\n") == 0)
            printf("%ld %ld\n", atomic_exchange(&longest_gap, 0), (long)last_step);
        else if (strcmp(line, "calls\n") == 0)
            printf("%.2f\n", ns_per_call());
    }
    return 0;
}
