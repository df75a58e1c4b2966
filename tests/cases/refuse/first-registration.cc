// Nothing uses the file's first constructed variable: its constructor is the whole point.
//: refuse naming start-up hotfix_on_attach
__attribute__((noipa)) long &handlers()
{
    static long count;
    return count;
}

__attribute__((noipa)) void enrol(const char *) { handlers()++; }

#if FIX
static struct Enrolment { Enrolment(const char *name) { enrol(name); } } first("first");
#endif

extern "C" long answer(long) { return 100 * handlers() + FIX; }
