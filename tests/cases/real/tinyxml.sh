# TinyXML, in C++, gets Debian's three fixes, and runs its own tests before and after. They mend the escaping of
# ampersands, an endless loop (CVE-2021-42260) and a failed assertion in a virtual method (CVE-2023-34194).
#: module libtinyxml.so
#: ask test => failed
#: shell cmp answers answers.0
#: attach
#: ask test => passed
#: shell cmp answers answers.1
#: detach
#: ask test => failed
#: shell cmp answers answers.0
debian_source tinyxml bookworm source
cd source
suite_driver
# The tests are written to run once, so each run first resets what the last one left.
sed 's/^int main()/extern "C" int suite(int, char **)/
    /const char. demoStart =/i gPass = gFail = 0; TiXmlBase::SetCondenseWhiteSpace(true);' xmltest.cpp >tests.cpp
g++ -g -DTIXML_USE_STL -c tests.cpp
gcc -O2 -g -c driver.c
g++ -r driver.o tests.o -o suite.o
build() {
    library_and_driver "$1" g++ libtinyxml.so suite.o tinyxml{,error,parser}.cpp
    cp utf8test*.xml "$OUT/$1"
}
build 1
for fix in CVE-2023-34194 CVE-2021-42260 entity-encoding; do patch -R -p1 <debian/patches/$fix.patch; done
build 0
record_answers test
