// A coroutine is parked in the old function across an attach, and another in the patch across a detach.
//: forms rebuild
//: ask 1 => 0
//: attach
//: ask 0 => 10
//: ask 1 => 0
//: detach
//: ask 0 => 11
#include <ucontext.h>

static ucontext_t caller, coroutine;
static char stack[1 << 16];
static long result;

__attribute__((noipa)) void task(void)
{
    swapcontext(&coroutine, &caller);
    result = 10 + FIX;
}

long answer(long x)
{
    if (x) {
        getcontext(&coroutine);
        coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
        coroutine.uc_link = &caller;
        makecontext(&coroutine, task, 0);
        result = 0;
    }
    swapcontext(&caller, &coroutine);
    return result;
}
