// The fix names a string and compares addresses with it, so the unedited function that returns it must follow.
//: ask 0 => 1
//: attach
//: ask 0 => 2
#if FIX
static const char local[] = "local";
#else
#define local "local"
#endif

__attribute__((noipa)) const char *kind(void) { return local; }

long answer(long x) { return x + (FIX ? 2 * (kind() == local) : kind()[0] == 'l'); }
