// Cancellation unwinds through new code and runs its destructors.
//: ask 0 => 1
//: attach
//: ask 0 => 3
#include <pthread.h>
#include <unistd.h>

static volatile long cleaned;
struct Guard { ~Guard() { cleaned += 1 + FIX; } };

static void *sleeper(void *)
{
    Guard guard;
    pthread_cancel(pthread_self());
    pause();
    return nullptr;
}

extern "C" long answer(long)
{
    pthread_t thread;
    pthread_create(&thread, nullptr, sleeper, nullptr);
    pthread_join(thread, nullptr);
    return cleaned;
}
