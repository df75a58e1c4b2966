// Nothing uses the new variable: its constructor is the whole point, and it is merged with the old one's.
//: refuse naming start-up
__attribute__((noipa)) long &handlers()
{
    static long count;
    return count;
}

__attribute__((noipa)) void enrol(const char *) { handlers()++; }

static struct Enrolment { Enrolment(const char *name) { enrol(name); } } first("first");
#if FIX
static Enrolment second("second");
#endif

extern "C" long answer(long) { return 100 * handlers() + FIX; }
