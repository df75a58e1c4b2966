/* Asked 0, it answers with its version. Asked 1, it starts again, and answers how many microseconds passed between its
   exec and the first call that ran a patch. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

__attribute__((noipa)) long version(long x) { return x + FIX; }

static long microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int main(int count, char **words)
{
    char line[32];
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    while (count > 2 && !version(0))
        usleep(200);
    printf("%ld\n", count > 2 ? microseconds() - atol(words[2]) : 0);
    while (fgets(line, sizeof line, stdin)) {
        if (atoi(line)) {
            sprintf(line, "%ld", microseconds());
            execl(words[0], words[0], words[1], line, NULL);
        }
        printf("%ld\n", version(0));
    }
}
