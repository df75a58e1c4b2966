// A busy thread and its signal handler, on a stack that lies above it, both call the replaced functions.
//: cycles 10
//: attach
//: ask 1 => 2
//: ask 0 => 0
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

static _Atomic long mixed;
static pthread_t spinner;

__attribute__((noipa)) long inner(void) { return 1 + FIX; }

__attribute__((noipa)) long outer(void)
{
    long sum = 0;
    for (int i = 0; i < 500; i++)
        sum += inner();
    return sum - 500 * (1 + FIX);
}

static void handle(int signal) { mixed += outer() != 0; }

static void *spin(void *stack)
{
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = 1 << 16}, NULL);
    for (;;)
        mixed += outer() != 0;
}

static void *pester(void *unused)
{
    for (;; usleep(100))
        pthread_kill(spinner, SIGUSR1);
    return unused;
}

void start(void)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_ONSTACK}, NULL);
    pthread_create(&spinner, NULL, spin, mmap(NULL, 1 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    pthread_create(&(pthread_t){0}, NULL, pester, NULL);
}

long answer(long x) { return x ? inner() : mixed; }
