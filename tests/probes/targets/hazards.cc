// Ways of leaving a function that a probe on its return must let through. Each line of input picks one.
#include <atomic>
#include <cerrno>
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <execinfo.h>
#include <pthread.h>
#include <stdexcept>
#include <sys/time.h>
#include <sys/wait.h>
#include <thread>
#include <ucontext.h>
#include <unistd.h>

#define KEEP extern "C" __attribute__((noipa))
static volatile long sink;
static std::atomic<long> cleaned, signals;
struct Guard { ~Guard() { cleaned++; } };

KEEP long hit_throw(long x) { if (x) throw std::runtime_error("no"); return 0; }
KEEP long hit_tail(long x) { return hit_throw(x); }
KEEP long hit_guarded(long x) { Guard guard; return hit_tail(x) + 1; }
static long exceptions()
{
    for (long i = 0; i < 10; i++) {
        try { hit_guarded(i % 2); } catch (const std::runtime_error &) { cleaned += 100; }
        try { hit_tail(1); } catch (...) { cleaned += 1000; }
    }
    return cleaned.exchange(0);
}

static jmp_buf back;
KEEP long hit_jump(long x) { if (x) longjmp(back, 1); return 1; }
static long jumps()
{
    static long total, i;
    for (total = i = 0; i < 100000; i++)
        total += setjmp(back) ? 2 : hit_jump(i % 2);
    return total;
}

static std::atomic<bool> parked;
KEEP long hit_wait(long x) { Guard guard; parked = true; for (;;) pause(); return x; }
static long cancellation()
{
    pthread_t thread;
    void *result;
    pthread_create(&thread, nullptr, [](void *) -> void * { Guard guard; sink = hit_wait(0); return nullptr; }, nullptr);
    while (!parked.exchange(false)) usleep(100);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    return cleaned.exchange(0) * 10 + (result == PTHREAD_CANCELED);
}

KEEP long hit_deep(long n) { if (!n) return 0; long below = hit_deep(n - 1); sink = below; return below + 1; }
KEEP long hit_odd(long n);
KEEP long hit_even(long n) { return n ? hit_odd(n - 1) : 1; }
KEEP long hit_odd(long n) { return n ? hit_even(n - 1) : 0; }
static long recursion() { return hit_deep(50000) + hit_even(1000000); }

// The handler interrupts the probes' own code, calls a probed function, and unwinds its stack.
KEEP long hit_sum(long a, double b) { return a + (long)b; }
static long handlers()
{
    void *frames[64];
    backtrace(frames, 64);
    signal(SIGALRM, [](int) { void *frames[64]; signals += backtrace(frames, 64) > 0 ? hit_sum(-2, 3.0) : 0; });
    itimerval often = {{0, 200}, {0, 200}}, never = {};
    setitimer(ITIMER_REAL, &often, nullptr);
    long wrong = 0;
    for (long i = signals = 0; signals < 500; i++)
        wrong += hit_sum(i, 2.0) != i + 2;
    setitimer(ITIMER_REAL, &never, nullptr);
    return wrong;
}

KEEP long hit_fork() { long child = fork(); sink = child; return child; }
static long forks()
{
    int status;
    long child = hit_fork();
    if (!child) _exit(hit_sum(40, 2.0));
    waitpid(child, &status, 0);
    return WEXITSTATUS(status);
}

// A call that begins on one thread, is parked, and ends on another at the next line of input.
static ucontext_t coroutine, outside;
KEEP long hit_yield(long x) { swapcontext(&coroutine, &outside); return x + 1; }
static long park()
{
    static char stack[1 << 16];
    getcontext(&coroutine);
    coroutine.uc_stack = {stack, 0, sizeof stack};
    makecontext(&coroutine, [] { sink = hit_yield(76); setcontext(&outside); }, 0);
    return swapcontext(&outside, &coroutine);
}
static long resume() { std::thread([] { swapcontext(&outside, &coroutine); }).join(); return sink; }

KEEP long hit_errno(const char *text) { sink = errno; errno = EDOM; return sink + !text; }
static long errors() { errno = ERANGE; long seen = hit_errno((char *)0x7000000000); return seen * 100 + errno; }

KEEP long hit_frames() { void *frames[64]; int count = backtrace(frames, 64); sink = (long)frames[count - 1]; return sink; }
static long backtraces() { void *frames[64]; int count = backtrace(frames, 64); return hit_frames() == (long)frames[count - 1]; }

KEEP long own_caller() { return (long)__builtin_return_address(0); }

extern "C" long answer(long x)
{
    static long (*const cases[])() = {exceptions, jumps, cancellation, recursion, handlers, forks, park, resume, errors, backtraces};
    return cases[x]();
}
