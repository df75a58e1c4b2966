// A running loop jumps back to the very entry of the function being replaced.
//: flags -Os
//: cycles 10
//: attach
//: ask 1 => 1
//: ask 0 => 0
#include <pthread.h>

struct node { struct node *next; long spare; };
static struct node chain[200000];
static _Atomic long wrong;

__attribute__((noipa)) char *last(struct node *node)
{
    while (node->next)
        node = node->next;
    return (char *)node + FIX;
}

static void *walk(void *unused)
{
    for (;;)
        wrong += (unsigned long)(last(chain) - (char *)&chain[199999]) > 1;
    return unused;
}

void start(void)
{
    for (int i = 1; i < 200000; i++)
        chain[i - 1].next = &chain[i];
    pthread_create(&(pthread_t){0}, NULL, walk, NULL);
    pthread_create(&(pthread_t){0}, NULL, walk, NULL);
}

long answer(long x) { return x ? last(chain) - (char *)&chain[199999] : wrong; }
