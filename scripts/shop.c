/* A small service with a bug, for scripts/demo. It holds its orders in memory, and answers one request a line:
 *
 *   order QUANTITY PRICE
 *   total
 */
#include <stdio.h>
#include <sys/prctl.h>

struct order {
    long quantity;
    long price;
};

enum { CAPACITY = 1000 };
static struct order orders[CAPACITY];
static int order_count;

long cost(const struct order *order)
{
    return order->quantity + order->price;
}

__attribute__((noinline)) void answer(const char *request)
{
    long quantity, price, total = 0;
    if (sscanf(request, "order %ld %ld", &quantity, &price) == 2 && order_count < CAPACITY)
        orders[order_count++] = (struct order){.quantity = quantity, .price = price};
    for (int i = 0; i < order_count; i++)
        total += cost(&orders[i]);
    printf("orders: %d, total: %ld\n", order_count, total);
}

int main(void)
{
    /* Under Yama, this lets the demo work without sudo. hotfix itself needs nothing from a target. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);

    char request[100];
    while (fgets(request, sizeof request, stdin)) {
        answer(request);
        fflush(stdout);
    }
    return 0;
}
