# Lua 5.4.7 to 5.4.8 by clang and lld. Two string literals become named constants, whose addresses the new code
# compares: the functions that return them have to agree with it, although their own code reads the same.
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
lua_build 0 clang -O2 -fuse-ld=lld
lua_build 1 clang -O2 -fuse-ld=lld
record_answers 'return tour()'
