// New code compares a pointer that old code stored with a string literal and a named constant.
//: ask 0 => 0
//: attach
//: ask 0 => 11
static const char *const fallback = "fallback";
static const struct mode { long speed; } slow = {1}, fast = {1};
static const char *volatile name;
static const struct mode *volatile mode;

void start(void) { name = fallback, mode = &slow; }

long answer(long x) { return x ? mode == &fast : FIX ? 10 * (name == fallback) + (mode == &slow) : 0; }
