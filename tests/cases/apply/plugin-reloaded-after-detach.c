// A plug-in is reloaded at its old address while the library that it needs moves, and then the same patch returns.
//: forms unit
//: prepare cc -g -O2 -shared -fPIC -DDEP ../src/case.c -o libdep.so && cc -g -O2 -shared -fPIC -DFIX=0 -DPLUGIN ../src/case.c -L. -ldep -Wl,-rpath,'$ORIGIN' -o plugin.so
//: ask 1 => 11
//: attach
//: ask 0 => 12
//: detach patch.so
//: ask 1 => 11
//: attach
//: ask 0 => 12
#if defined DEP
long base = 10;
#elif FIX || defined PLUGIN
extern long base;
long version(void) { return base + 1 + FIX; }
#else
#include <dlfcn.h>
#include <sys/mman.h>
static void *plugin;
long answer(long x)
{
    if (x && plugin) {
        long page = (long)dlsym(plugin, "base") & -4096;
        dlclose(plugin);
        // Any allocation may land where the library was.
        mmap((void *)page, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    }
    if (x)
        plugin = dlopen("./plugin.so", RTLD_NOW);
    return ((long (*)(void))dlsym(plugin, "version"))();
}
#endif
