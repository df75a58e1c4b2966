// Nothing in the part writes its copy of the static, so the compiler takes it for a constant.
//: forms part
//: refuse naming limit extern
static long limit = 10;

#ifndef PART
void start(void) { limit = 20; }
#endif

long answer(long x) { return (x < limit ? x : limit) + FIX; }
