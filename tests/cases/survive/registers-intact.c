// The only thread computes in vector registers and the red zone while it is borrowed.
//: needs AVX2
//: flags -O2 -mavx2
//: forms rebuild
//: cycles 30
//: attach
//: ask 0 => 2
#include <immintrin.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((noipa)) long answer(long x) { return x * (1 + FIX); }

__attribute__((noipa)) long miscount(long rounds)
{
    volatile long red_zone[8] = {0};
    __m256i sum = _mm256_setzero_si256(), step = _mm256_set_epi64x(4, 3, 2, 1);
    for (long i = 0; i < rounds; i++) {
        sum = _mm256_add_epi64(sum, step);
        __asm__ volatile("" : "+x"(sum), "+x"(step));
        red_zone[i & 7]++;
    }
    return sum[0] != rounds || sum[3] != 4 * rounds || red_zone[0] != rounds / 8 || red_zone[7] != rounds / 8;
}

void start(void)
{
    long errors = 0;
    puts("ready");
    while (!poll(&(struct pollfd){0, POLLIN, 0}, 1, 0))
        errors += miscount(1 << 20);
    exit(printf("%ld\n", 1000 * errors + answer(1)) < 0);
}
