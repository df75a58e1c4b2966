# Lua 5.4.7 built with -O2, and 5.4.8 with -O1. Nearly every function is replaced, which tests the linker.
#: ask return tour() => toured
#: shell cmp answers answers.0
#: ask return count() => 1
#: attach
#: ask return tour() => toured
#: shell cmp answers answers.1
#: ask return count() => 2
#: detach
#: ask return tour() => toured
#: shell cmp answers answers.0
#: ask return count() => 3
lua_build 0 gcc -O2
lua_build 1 gcc -O1
record_answers 'return tour()'
