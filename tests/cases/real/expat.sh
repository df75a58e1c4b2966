# Expat gets Debian's fix for split UTF-16 surrogate pairs, and runs its own tests before and after. The fixed
# functions come from a macro, and are reached only through tables. Version 2 also undoes a fix that added a field.
# One test, test_nsalloc_realloc_attributes, fails on a fresh start of the fixed build too.
#: module libexpat.so.1
#: ask test => failed
#: shell cmp answers answers.0
#: refuse 2 naming insideCdata
#: attach
#: ask test => failed
#: shell cmp answers answers.1 && ! grep utf16 answers
#: detach
#: ask test => failed
#: shell cmp answers answers.0
debian_source expat bookworm source
cd source
printf '#define %s\n' 'BYTEORDER 1234' 'HAVE_GETRANDOM 1' XML_{DTD,GE,NS}' 1' 'XML_CONTEXT_BYTES 1024' >expat_config.h
suite_driver
gcc -g -I. -Iexpat/lib -Dmain=suite -r expat/tests/{runtests,chardata,structdata,memcheck,minicheck}.c -o tests.o
compile() { gcc -O2 -g -fPIC -I. -c "expat/lib/$1.c"; }
build() {
    mkdir -p "$OUT/$1"
    gcc -shared -Wl,-soname,libexpat.so.1 xml{parse,role,tok}.o -o "$OUT/$1/libexpat.so.1"
    gcc -O2 -g driver.c tests.o "$OUT/$1/libexpat.so.1" -Wl,-rpath,'$ORIGIN' -o "$OUT/$1/target"
}
for file in xmlparse xmlrole xmltok; do compile $file; done
build 1
patch -R -p1 <debian/patches/CVE-2026-134703-1.patch
compile xmltok
build 0
patch -R -p1 <debian/patches/CVE-2026-141596-1.patch
compile xmlparse
build 2
record_answers test
