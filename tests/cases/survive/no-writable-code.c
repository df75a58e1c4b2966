// The target has forbidden itself writable code, so the jumps are written from outside.
//: cycles 10
//: kill-hotfix 20
//: attach
//: ask 1 => 2
//: ask 0 => 0
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static _Atomic long mixed;

__attribute__((noipa)) long inner(void) { return 1 + FIX; }
__attribute__((noipa)) long outer(void) { return inner() - (1 + FIX); }

static void *spin(void *unused)
{
    for (;;)
        mixed += outer() != 0;
    return unused;
}

void start(void)
{
    // PR_SET_MDWE where the kernel has it, and else the filter that systemd uses.
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mprotect, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, PROT_EXEC, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(65, 1, 0, 0, 0)) {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof filter / sizeof *filter, filter});
    }
    for (int i = 0; i < 2; i++)
        pthread_create(&(pthread_t){0}, NULL, spin, NULL);
}

long answer(long x) { return x ? inner() : mixed; }
