// Every kind of argument register, and the upper halves of vectors, pass through open gates.
//: needs AVX2
//: flags -O2 -mavx2
//: cycles 10
//: attach
//: ask 1 => 1
//: ask 0 => 0
#include <immintrin.h>
#include <pthread.h>
#include <stdarg.h>

static _Atomic long wrong;

__attribute__((noipa)) double weigh(long a, long b, long c, long d, long e, long f, long g, __m256d v, ...)
{
    va_list rest;
    va_start(rest, v);
    double sum = a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + v[0] + 2 * v[3];
    for (int i = 1; i < 8; i++)
        sum += i * va_arg(rest, double);
    va_end(rest);
    return sum - 140 - 9 - 140 + FIX;
}

static double call(void) { return weigh(1, 2, 3, 4, 5, 6, 7, _mm256_set_pd(4, 3, 2, 1), 1., 2., 3., 4., 5., 6., 7.); }

static void *spin(void *unused)
{
    for (;;) {
        double result = call();
        wrong += result != 0 && result != 1;
    }
    return unused;
}

void start(void) { pthread_create(&(pthread_t){0}, NULL, spin, NULL); }

long answer(long x) { return x ? call() : wrong; }
