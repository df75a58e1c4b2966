// The other function would be replaced, and the fix half done.
//: forms part
//: refuse naming heigth height
__attribute__((noipa)) long width(long x) { return x + FIX; }
#if FIX
long heigth(long x) { return x + 1; }
#else
__attribute__((noipa)) long height(long x) { return x; }
long answer(long x) { return width(x) * height(x); }
#endif
