/* A process to be borrowed. Its threads check that nothing about them changes.
 * It prints the addresses of its functions, then answers each line with its count of faults. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#ifndef STREAMS
#define STREAMS 0
#endif

static _Atomic long faults, computing;

long add(long a, long b)
{
    __asm__ volatile("pcmpeqd %%xmm7, %%xmm7" ::: "xmm7");
    return a + b;
}

long misbehave(long how)
{
    errno = EDOM;
    switch (how) {
    case 1: return *(volatile long *)8;
    case 2: abort();
    case 3: exit(1);
    case 4: _exit(1);
    case 5: for (;;) {}
    case 6: sleep(600);
    }
    return usleep(1);
}

static void on_exit_(void) { faults++; }

static void *compute(void *unused)
{
    for (;; computing = 1) {
        long seen;
        errno = 77;
        __asm__ volatile("movq %1, %%xmm7; movq %1, -128(%%rsp); mov $100000, %%ecx; std; 1: dec %%ecx; jnz 1b;"
                         "pushf; pop %%rcx; cld; movq %%xmm7, %0; add -128(%%rsp), %0; and $0x400, %%ecx; add %%rcx, %0"
                         : "=&r"(seen) : "r"(21L) : "xmm7", "rcx", "memory");
        faults += seen != 42 + 0x400 || errno != 77;
    }
    return unused;
}

static void *wait_for_events(void *unused)
{
    epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, -1);
    faults++;
    return unused;
}

static void *nap(void *unused)
{
    struct timespec time = {600, 0};
    nanosleep(&time, &time);
    faults++;
    return unused;
}

static void park(int signal) { faults += pause() + signal; }

static void *handle_on_other_stack(void *unused)
{
    sigaltstack(&(stack_t){malloc(65536), 0, 65536}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = park, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1);
    return unused;
}

/* Two threads that move numbered words through a socket, by each call that promises to move them all. */
enum { WORDS = 1 << 18 };
static int ends[2];

static void *stream(void *is_sender)
{
    long *words = calloc(WORDS, sizeof *words), size = WORDS * sizeof *words;
    struct iovec parts[] = {{words, 8}, {words + 1, size / 2}, {words + 1 + WORDS / 2, size / 2 - 8}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
    for (long round = 0;; round++) {
        for (long i = 0; is_sender && i < WORDS; i++)
            words[i] = round + i;
        if (!is_sender)
            faults += size != (round % 2 ? recv(ends[0], words, size, MSG_WAITALL) : recvmsg(ends[0], &message, MSG_WAITALL));
        else if (round % 2)
            faults += size != (round % 4 == 1 ? write(ends[1], words, size) : writev(ends[1], parts, 3));
        else
            faults += size != (round % 4 ? send(ends[1], words, size, 0) : sendmsg(ends[1], &message, 0));
        for (long i = 0; i < WORDS; i++)
            faults += words[i] != round + i;
    }
    return NULL;
}

int main(void)
{
    void *(*threads[])(void *) = {compute, wait_for_events, nap, handle_on_other_stack};
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    atexit(on_exit_);
    for (int i = 0; i < 4; i++)
        pthread_create(&(pthread_t){0}, NULL, threads[i], NULL);
    if (STREAMS && socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0)
        for (long is_sender = 0; is_sender < 2; is_sender++)
            pthread_create(&(pthread_t){0}, NULL, stream, (void *)is_sender);
    while (!computing)
        usleep(100);
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("%lu %lu %lu %lu\n", (long)add, (long)misbehave, (long)__errno_location, (long)exit);
    for (char line[8]; fgets(line, sizeof line, stdin);)
        printf("%ld\n", (long)faults);
}
