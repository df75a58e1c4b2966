/* What every hard target starts with. A fixture counts what goes wrong with it in `faults`. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/rseq.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

static _Atomic long faults;

__attribute__((noipa)) long answer(long x) { return 1000 * faults + x + FIX; }

#define SPAWN(function) pthread_create(&(pthread_t){0}, NULL, function, NULL)

#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define KILL(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)
#define FILTER(otherwise, ...)                                                                                        \
    do {                                                                                                              \
        struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_ABS, 0), __VA_ARGS__, BPF_STMT(BPF_RET, otherwise)};      \
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);                                                                       \
        faults += prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof rules / sizeof *rules, rules}) != 0; \
    } while (0)

/* Does main's job from somewhere else, with very little stack. */
__attribute__((unused)) static void serve(void)
{
    static char line[64];
    faults += write(1, "ready\n", 6) != 6;
    for (long got; (got = read(0, line, sizeof line)) != 0;) {
        char *digit = line + sizeof line;
        long value = answer(line[0] - '0') + (got < 0 ? 1000 : 0);
        *--digit = '\n';
        do
            *--digit = '0' + value % 10;
        while (value /= 10);
        faults += write(1, digit, line + sizeof line - digit) < 0;
    }
    _exit(0);
}
