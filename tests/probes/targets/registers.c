/* Fills every register that a callee may leave alone, calls one that does, and counts those that changed. */
#include <string.h>

#define EACH_GENERAL(step) ".set at, 0\n.irp r, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11\n" step "\n.set at, at + 8\n.endr\n"
#define EACH_VECTOR(step) ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n" step "\n.set at, at + 16\n.endr\n"

static volatile int sink;
__attribute__((noipa)) void hit(const char *text, long n) { sink = 1; }

void around(const unsigned char *before, unsigned char *after);
__asm__(".text\n.globl around\naround: push %rbx\npush %rbp\nmov %rdi, %rbx\nmov %rsi, %rbp\n"
        EACH_GENERAL("mov at(%rbx), %\\r") EACH_VECTOR("movups at(%rbx), %xmm\\n")
        "call hit\n"
        EACH_GENERAL("mov %\\r, at(%rbp)") EACH_VECTOR("movups %xmm\\n, at(%rbp)")
        "pop %rbp\npop %rbx\nret\n");

long answer(long x)
{
    unsigned char before[9 * 8 + 16 * 16], after[sizeof before];
    for (unsigned i = 0; i < sizeof before; i++)
        before[i] = i * 7 + x;
    around(before, after);
    return memcmp(before, after, sizeof before) != 0;
}
