// The file's constructor registers a handler in another file's registry. To run it for `banner` would do so twice.
//: refuse naming banner
#include <string>

__attribute__((noipa)) long &handlers()
{
    static long count;
    return count;
}

__attribute__((noipa)) void enrol(const char *) { handlers()++; }

static struct Enrolment { Enrolment(const char *name) { enrol(name); } } first("first");
#if FIX
static std::string banner(30, '=');
#else
static const struct { long size() const { return 0; } } banner;
#endif

extern "C" long answer(long) { return 100 * handlers() + banner.size(); }
