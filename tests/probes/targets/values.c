/* Functions with arguments of every kind. Line N calls the Nth, and 0 calls them all. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define KEEP __attribute__((noinline))
#define USE(...) use(0, __VA_ARGS__)
static volatile long sink;
KEEP void use(int count, ...) { __asm__ volatile("" ::: "memory"); sink += count; }

enum side { BUY = 1, SELL = -2 };
struct point { int x; float y; double z; };
struct customer { const char *name; char code[4]; unsigned vip : 1; int debt : 5; };
struct order { long price; enum side side; struct customer *customer; short sizes[3]; };

struct customer ada = { "Ada", "ABCD", 1, -3 };
struct order first = { 120, SELL, &ada, { 1, 2, 3 } };
struct order *orders[2] = { &first, 0 };
int grid[2][2] = { { 1, 2 }, { 3, 4 } };
void *opaque = "hidden";
__thread int mine;

KEEP int scalars(signed char tiny, uint16_t small, int64_t big, bool flag, float f, double d, enum side side)
{
    USE(tiny, small, big, flag, f, d, side);
    return -7;
}

KEEP double stacked(int a, int b, int c, int d, int e, int f, int g, long double h, struct order order, short i)
{
    USE(a, b, c, d, e, f, g, h, &order, i);
    return 0.5;
}

KEEP struct point mirror(struct point point)
{
    USE(&point);
    point.x = -point.x;
    return point;
}

KEEP struct order copy(const struct order *order, long price)
{
    struct order result = *order;
    USE(order, price);
    result.price = price;
    return result;
}

KEEP long cost(const struct order *order, int quantity)
{
    USE(order, quantity);
    return (uintptr_t)order > 4096 ? order->price * quantity : -1;
}

KEEP const char *greet(const char *text)
{
    USE(text);
    return "bye";
}

KEEP static long shrunk(long unused, long factor, const struct order *order, long x)
{
    return order->price * factor + x + sink;
}

static inline __attribute__((always_inline)) long always(long x) { return x + sink; }
long sometimes(long x) { return x * sink; }
long (*volatile pointer)(long) = sometimes;

static void strings(void)
{
    char *pages = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), reused[300];
    mprotect(pages + 4096, 4096, PROT_NONE);
    greet(strcpy(pages + 4096 - 5, "edge"));
    greet(pages + 4096);
    greet(0);
    greet("\x1b[2J\xc2\x9b" "6n\n");
    memset(reused, 'a', sizeof reused);
    greet(reused);
    greet(strcpy(reused, "before"));
    greet(strcpy(reused, "after"));
    munmap(pages, 8192);
}

long answer(long x)
{
    static long asked;
    USE(++asked, mine++);
    scalars(-1, 65535, INT64_MIN, true, 1.5f, -2.25, SELL);
    stacked(1, 2, 3, 4, 5, 6, 7, 8.5L, first, -9);
    sink += mirror((struct point){ 1, 2.5f, 3.5 }).x + copy(&first, 5).price;
    strings();
    cost(0, 1);
    cost((struct order *)8, 2);
    for (int i = 3; i < 6; i++)
        cost(&(struct order){ 50 * i, i == 4 ? BUY : SELL, i == 5 ? 0 : &ada }, i);
    sink = 0;
    return shrunk(x + 1, 3, orders[0], x) + always(x) + sometimes(x) + pointer(x);
}
