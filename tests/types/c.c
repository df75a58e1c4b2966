// Changes of C types. Each section is one case; tests/type_rules.rs gives the format.

//= refuse field-appended: order note
struct order { long price; NEW(long note;) };
KEEP long cost(struct order *order) { return order->price + FIX; }
long answer(long x) { return cost((struct order *)x); }

//= refuse field-in-padding: order urgent
struct order { char kind; NEW(char urgent;) long price; };
long answer(struct order *order) { return order->price + FIX; }

//= refuse field-removed: order removed
struct order { long price; int kind; OLD(int spare;) };
long answer(struct order *order) { return order->price + FIX; }

//= refuse field-renamed: order replaced
struct order { long price; OLD(long tax;) NEW(long discount;) };
long answer(struct order *order) { return order->price + FIX; }

//= refuse field-becomes-float: order double
struct order { OLD(long) NEW(double) price; };
long answer(struct order *order) { return order->price + FIX; }

//= refuse field-loses-its-sign: order unsigned
struct order { NEW(unsigned) int price; };
long answer(struct order *order) { return order->price + FIX; }

//= refuse long-double-becomes-float128: sample
struct sample { OLD(long double) NEW(__float128) value; long count; };
long answer(struct sample *sample) { return sample->count + FIX; }

//= refuse packed: header length
struct NEW(__attribute__((packed))) header { char kind; int length; };
long answer(struct header *header) { return header->length + FIX; }

//= refuse aligned: line alignment
struct NEW(__attribute__((aligned(32)))) line { long words[4]; };
long answer(struct line *line) { return line->words[1] + FIX; }

//= refuse union-grows: value text
union value { long number; NEW(char text[24];) };
long answer(union value *value) { return value->number + FIX; }

//= refuse union-travels-differently: passing
union value { double real; NEW(long number;) };
long answer(union value value) { return value.real + FIX; }

//= refuse inner-array-reshaped: grid cells
struct grid { int cells OLD([2][8]) NEW([4][4]); };
long answer(struct grid *grid) { return grid->cells[1][1] + FIX; }

//= refuse flexible-array-element: buffer short
struct buffer { long length; OLD(char) NEW(short) data[]; };
long answer(struct buffer *buffer) { return buffer->data[3] + FIX; }

//= refuse anonymous-member-reordered: packet second
struct packet { long id; union { struct { OLD(int first, second;) NEW(int second, first;) }; long both; }; };
long answer(struct packet *packet) { return packet->first + FIX; }

//= refuse typedef-of-anonymous-struct: point_t
typedef struct { OLD(int x, y;) NEW(int y, x;) } point_t;
static void *volatile saved;
long answer(long x) { point_t *point = saved; return point->x + x; }

//= refuse typedef-widened: answer
typedef OLD(int) NEW(long) count_t;
long answer(count_t count) { return count + FIX; }

//= refuse callback-gains-parameter: handlers on_read
struct handlers { long (*on_read)(long NEW(, long)); };
long answer(struct handlers *handlers) { return handlers->on_read(1 NEW(, 2)) + 1; }

//= refuse struct-behind-callback: event when
struct event { NEW(long when;) long kind; };
struct handlers { long (*on_event)(struct event *); };
long answer(struct handlers *handlers) { return handlers->on_event(0) + FIX; }

//= refuse becomes-variadic: answer ...
long answer(long x NEW(, ...)) { return x + FIX; }

//= refuse result-dropped: answer void
long total;
OLD(long) NEW(void) answer(long x) { total += x + FIX; OLD(return total;) }

//= refuse pointer-to-another-struct: signature invoice
struct order { long price; };
struct invoice { char paid; long price; };
long answer(OLD(struct order) NEW(struct invoice) *item) { return item->price; }

//= refuse enum-shrinks: state size
enum NEW(__attribute__((packed))) state { IDLE, OPEN };
long answer(enum state *state) { return *state + FIX; }

//= refuse enumerator-removed: state CLOSED
enum state { IDLE, OPEN, OLD(CLOSED) };
long answer(enum state state) { return state + FIX; }

//= refuse mutually-recursive: edge weight
struct node { struct edge *edges; long id; };
struct edge { struct node *to; NEW(int weight;) struct edge *next; };
long answer(struct node *node) { return node->id + FIX; }

//= refuse through-a-global: limits high answer
struct limits { OLD(long low, high;) NEW(long high, low;) } *limits;
long answer(long x) { return x + limits->low; }

//= refuse through-a-thread-local: limits high
static __thread struct limits { OLD(long low, high;) NEW(long high, low;) } limits;
long answer(long x) { return limits.high++ + (limits.low += x); }

//= refuse through-a-function-static: totals
long answer(long x) { static struct totals { OLD(long a, b;) NEW(long b, a;) } totals; return totals.a++ + (totals.b += x); }

//= refuse through-a-static-that-clang-splits: totals
static struct totals { OLD(long a, b;) NEW(long b, a;) } totals;
long answer(long x) { return totals.a++ + (totals.b += x); }

//= refuse through-an-inlined-callee: session retries
struct session { NEW(long flags;) long retries; };
static inline __attribute__((always_inline)) long retries(void *data) { struct session *session = data; return session->retries; }
long answer(void *data) { return retries(data) + 1; }

//= refuse through-a-called-function: session retries
struct session { NEW(long flags;) long retries; };
static void *volatile saved;
KEEP struct session *current(void) { return saved; }
long answer(long x) { return current()->retries + x; }

//= refuse through-a-new-helper: session retries
struct session { NEW(long flags;) long retries; };
struct session *sessions;
NEW(static KEEP long retries(void *data) { struct session *session = data; return session->retries; })
long answer(void *data) { return OLD(data != 0) NEW(retries(data) + 1); }

//= refuse through-a-cast-alone: session retries cast
struct session { NEW(long flags;) long retries; };
long answer(void *data) { return ((struct session *)data)->retries; }

//= refuse through-a-cast-with-an-index: slot
struct slot { long key; NEW(long hits;) };
long answer(void *table, long index) { return ((struct slot *)table)[index].key; }

//= refuse through-sizeof-alone: slot
#include <stdlib.h>
struct slot { long key; NEW(long hits[4];) };
void *saved;
long key(struct slot *slot) { return slot->key; }
long answer(long x) { saved = calloc(x, sizeof(struct slot)); return 0; }

//= refuse through-container-of: item
#include <stddef.h>
struct link { struct link *next; };
struct item { long value; NEW(long extra;) struct link link; };
long answer(struct link *link) { return ((struct item *)((char *)link - offsetof(struct item, link)))->value; }

//= refuse through-a-new-type: session
struct session { NEW(long flags;) long retries; };
struct session *sessions;
NEW(struct cursor { struct session *volatile at; };)
long answer(void *data) { NEW(struct cursor cursor = {data}; return cursor.at != 0;) OLD(return data == 0;) }

//= refuse renamed-behind-void-pointer: session_v2
struct OLD(session) NEW(session_v2) { NEW(long flags;) long id, retries; };
long answer(void *data) { struct OLD(session) NEW(session_v2) *session = data; return session->retries; }

//= refuse local-struct-that-outlives-the-call: state
long answer(void *data) { struct state { NEW(long extra;) long count; } *state = data; return ++state->count; }

//= refuse constants-renumbered-for-an-int: OPEN
enum state { IDLE, NEW(CONNECTING,) OPEN };
int current;
long answer(long x) { return x + (current == (int)(enum state)OPEN); }

//= refuse enumerators-swapped-in-int: state CLOSED
enum state { IDLE, OLD(OPEN, CLOSED) NEW(CLOSED, OPEN) };
int current;
long answer(long x) { if (current == (int)(enum state)OPEN) current = CLOSED; return x; }

//= refuse first-enumerators-swapped-in-int: state OPEN
enum state { OLD(IDLE, OPEN) NEW(OPEN, IDLE) };
_Bool current;
long answer(long x, long y) { return current == (int)(enum state)OPEN ? x : y; }

//= refuse local-enum-kept-in-int: phase CONNECTING
long answer(int *kept) {
    volatile enum phase { IDLE, NEW(CONNECTING,) OPEN } phase = *kept;
    *kept = OPEN;
    return phase == OPEN;
}

//= refuse local-struct-copied-from-state: totals
char saved[16];
long answer(long x) {
    struct totals { OLD(long sum, calls;) NEW(long calls, sum;) } totals;
    __builtin_memcpy(&totals, saved, sizeof totals);
    totals.sum += x, totals.calls++;
    __builtin_memcpy(saved, &totals, sizeof totals);
    return totals.sum;
}

//= refuse local-struct-copied-from-a-field: totals
struct plugin { long id; void *data; };
long answer(struct plugin *plugin) {
    struct totals { OLD(long sum, calls;) NEW(long calls, sum;) } totals;
    __builtin_memcpy(&totals, plugin->data, sizeof totals);
    totals.sum += plugin->id, totals.calls++;
    __builtin_memcpy(plugin->data, &totals, sizeof totals);
    return totals.sum;
}

//= refuse local-struct-copied-by-a-callee: totals
char saved[16];
KEEP void exchange(void *object) { char old[16]; __builtin_memcpy(old, saved, 16); __builtin_memcpy(saved, object, 16); __builtin_memcpy(object, old, 16); }
long answer(long x) {
    struct totals { OLD(long sum, calls;) NEW(long calls, sum;) } totals = {.sum = x};
    exchange(&totals);
    return totals.sum;
}

//= refuse cast-in-clone: session cast
struct session { NEW(long flags;) long retries; };
static __attribute__((noinline)) long retries(void *data, long by) { return ((struct session *)data)->retries++ * by; }
long answer(void *data) { return retries(data, 3); }

//= refuse cast-in-a-new-helper: session cast
struct session { NEW(long flags;) long retries; };
struct session *sessions;
NEW(static KEEP long retries(void *data) { return ((struct session *)data)->retries; })
long answer(void *data) { return OLD(data != 0) NEW(retries(data) + 1); }

//= refuse cast-nested-swapped: range cast
struct range { OLD(long low, high;) NEW(long high, low;) };
struct session { long id[4]; struct range range; };
long answer(void *data) { return ((struct session *)data)->range.high - ((struct session *)data)->range.low; }

//= refuse cast-nameless-nested-swapped: high cast
struct session { long id[4]; struct { OLD(long low, high;) NEW(long high, low;) } ranges[2]; };
long answer(void *data) { return ((struct session *)data)->ranges[1].high - ((struct session *)data)->ranges[1].low; }

//= refuse typedef-behind-void-pointer: retries
typedef struct { OLD(long id, retries;) NEW(long retries, id;) } *session_t;
long answer(void *data) { session_t OLD(s) NEW(session) = data; return OLD(s) NEW(session)->retries; }

//= refuse typedef-behind-a-cast-alone: retries cast
typedef struct { OLD(long id, retries;) NEW(long retries, id;) } *session_t;
long answer(void *data) { return ((session_t)data)->retries; }

//= refuse typedef-of-a-number-behind-void-pointer: sample_t
typedef OLD(int) NEW(float) sample_t;
static void *volatile saved;
long answer(long x) { sample_t *samples = saved, sample = samples[x]; return sample; }

//= refuse bit-fields-swapped: flags 0.1
struct flags { OLD(unsigned ready : 1, closed : 1;) NEW(unsigned closed : 1, ready : 1;) };
long answer(struct flags *flags) { return flags->ready; }

//= refuse variable-changes-kind: ratio double
OLD(long) NEW(double) ratio;
long answer(long x) { return x * ratio; }

//= refuse every-violation-is-listed: first second scale
struct first { NEW(long pad;) long value; };
struct second { NEW(long pad;) long value; };
KEEP long scale(OLD(int) NEW(long) by) { return by * (2 + FIX); }
long answer(struct first *a, struct second *b) { return scale(a->value) + b->value; }

//= refuse opaque-handle: handle
//: forms rebuild
#ifdef OTHER
struct handle { long id; NEW(long extra;) };
long id_of(struct handle *handle) { return handle->id; }
#else
struct handle;
long id_of(struct handle *handle);
long answer(struct handle *handle) { return id_of(handle) + FIX; }
#endif

//= refuse part-with-a-wrong-copy: order discount
//: forms part
struct order { long quantity; NEW(long discount;) long price; };
static void *volatile saved;
long answer(long x) { struct order *order = saved; return order->price + x; }

//= refuse part-defines-an-opaque-type-wrongly: handle
//: forms part
#if defined OTHER || defined PART
struct handle { NEW(long extra;) long id, uses; };
#endif
#ifdef OTHER
long id_of(struct handle *handle) { return handle->id; }
#else
struct handle;
long answer(struct handle *handle) { return OLD(handle != 0) NEW(handle->id); }
#endif

//= refuse part-misdeclares-a-function: scale
//: forms part
#ifdef OTHER
long scale(long x) { return 2 * x; }
#else
NEW(long scale(double x);)
long answer(long x) { return OLD(x) NEW(scale(x) + 1); }
#endif

//= accept local-changes-its-type
long answer(long x) { volatile OLD(int) NEW(long) sum = x; return sum + 1; }

//= accept local-points-to-another-type
struct a { long x, y; } *first;
struct b { int y, x; } *second;
long answer(long x) { OLD(struct a *p = first;) NEW(struct b *p = second;) return p->x + x; }

//= accept struct-private-to-a-call
long answer(long x) { volatile struct tally { NEW(long odd;) long even; } tally = {0}; tally.even = x; return tally.even + FIX; }

//= accept struct-private-beside-typed-state
struct order { long price; const char *name; };
long calls;
long answer(struct order *order) {
    volatile struct tally { NEW(long odd;) long even, all; } tally = {0};
    tally.even = order->price + calls++;
    return tally.even + FIX;
}

//= accept typedef-of-a-local-buffer
typedef OLD(int) NEW(long) sum_t;
long answer(void *data) { volatile sum_t sums[2] = {data != 0}, *last = sums + 1; return *last + sums[0] + FIX; }

//= accept cast-beside-a-changed-member
struct range { OLD(int low, high;) NEW(int high, low;) };
struct session { long id[4], retries; struct range range; };
long answer(void *data) { return ((struct session *)data)->retries + FIX; }

//= accept static-that-clang-splits
//: forms rebuild
static struct totals { long a, b; } totals;
long answer(long x) { return totals.a++ + (totals.b += x) + FIX; }

//= accept type-only-in-the-patch
NEW(struct entry { long key; struct entry *next; }; static struct entry *volatile entries;)
long answer(long x) { NEW(for (struct entry *e = entries; e; e = e->next) x += e->key;) return x; }

//= accept tag-renamed
struct OLD(order) NEW(purchase) { long price; struct OLD(order) NEW(purchase) *next; };
long answer(struct OLD(order) NEW(purchase) *order) { return order->price + FIX; }

//= accept other-spellings
typedef long long wide;
struct order { OLD(long) NEW(const volatile wide) price; OLD(char) NEW(unsigned char) *name; OLD(char tail[0];) NEW(char tail[];) };
long answer(struct order *NEW(restrict) order) { return order->price + FIX; }

//= accept void-pointer-gets-its-type
struct order { long price; } *orders;
long answer(OLD(void) NEW(struct order) *data) { struct order *order = data; return order->price + FIX; }

//= accept union-gains-a-member-that-fits
union value { long number; NEW(void *pointer;) };
long answer(union value *value) { return value->number + FIX; }

//= accept enumerator-renamed
enum state { IDLE, OLD(OPEN) NEW(CONNECTED), CLOSED };
long answer(enum state state) { return state + FIX; }

//= accept named-constant-edited
enum { LIMIT = OLD(10) NEW(20), RETRIES = 3 };
long answer(long x) { return x < LIMIT ? x : RETRIES; }

//= accept natural-alignment-stated
struct line { NEW(_Alignas(8)) long words[4]; };
long answer(struct line *line) { return line->words[1] + FIX; }

//= accept changed-type-out-of-reach
struct report { long id; NEW(long extra;) };
struct order { long quantity, price; };
long id_of(struct report *report) { return report->id; }
long answer(struct order *order) { return order->quantity + FIX; }

//= accept namesakes-in-two-files
#ifdef OTHER
struct state { char name[3]; double ratio; };
double ratio_of(void *data) { struct state *state = data; return state->ratio; }
#else
struct state { long count; struct state *next; };
long answer(void *data) { struct state *state = data; return state->count + FIX; }
#endif

//= accept new-type-named-like-another-files
#ifdef OTHER
struct entry { char name[3]; long key; };
long key_of(struct entry *entry) { return entry->key; }
#else
NEW(struct entry { long key, hits; };)
long answer(long x) { NEW(volatile struct entry entry = {x, 1}; x = entry.key + entry.hits;) return x; }
#endif

//= accept opaque-handle-and-a-namesake
//: forms part unit rebuild
#ifdef OTHER
struct handle { char other; };
long other(struct handle *handle) { return handle->other; }
#else
struct handle;
long answer(struct handle *handle) { return (handle != 0) + FIX; }
#endif

//= accept part-with-a-true-copy
//: forms part
struct customer NEW(;) OLD({ long id; };)
typedef struct order { struct customer *customer; enum { NEW_ORDER, PAID } state : 2; long price; } order;
long answer(order *order) { return order->price + FIX; }

//= accept exotic-members
struct all {
    _Complex double z; long double x87; __int128 wide; _Bool flag : 1; _Atomic int counter;
    int vector __attribute__((vector_size(16))); long (*old_style)(); long (*rows)[3];
    enum big { LOW = -1, HIGH = 1L << 40 } big; unsigned full : 32;
    struct __attribute__((packed)) { char c; unsigned long spans : 60; } tight;
};
long answer(struct all *all, int n, long matrix[n][n]) { return all->flag + matrix[1][1] + FIX; }
