/* Line N makes N calls of `price`, or if it is negative, does one of a few other things. */
#define _GNU_SOURCE
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
static volatile long sink, mixed;

KEEP long fee(void) { return FIX; }
KEEP long price(long n, const char *note) { long before = fee(); sink = n; mixed += before != FIX; return 100 + FIX; }

KEEP void nap(int ms) { usleep(ms * 1000); sink++; }
KEEP void receipt(void) { sink++; }
KEEP void tax(void) { nap(2); if (FIX == 2) receipt(); sink++; }
KEEP void item(void) { tax(); sink += fee(); }
void (*volatile finish)(void) = receipt;
static inline __attribute__((always_inline)) void items(int count) { while (count--) item(); }
KEEP void checkout(int count) { items(count); nap(20); finish(); sink++; }
KEEP long fib(long n) { long sum = n < 2 ? n : fib(n - 1) + fib(n - 2); sink = sum; return sum; }

static void *burst(void *count)
{
    for (long i = 0; i < (long)count; i++)
        price(i, "burst");
    return NULL;
}

static void forbid_reading(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, filter });
}

long answer(long x)
{
    pthread_t threads[20];
    int status;
    switch (x) {
    case -1: checkout(3); checkout(0); tax(); return 0;
    case -2: return fib(4);
    case -3:
        for (int i = 0; i < 20; i++) pthread_create(&threads[i], NULL, burst, (void *)50000);
        for (int i = 0; i < 20; i++) pthread_join(threads[i], NULL);
        return 0;
    case -4:
        for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, burst, (void *)(1L << 60));
        return 0;
    case -5: return mixed;
    case -6: forbid_reading(); return 0;
    case -8: return prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
    case -7:
        if (!fork()) { forbid_reading(); _exit(price(0, "child") != 100); }
        wait(&status);
        return status;
    }
    burst((void *)(x - 1));
    return price(x - 1, "last");
}
