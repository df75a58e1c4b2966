// The second version adds a virtual function to a class that the first one added, and whose object it inherits.
//: attach 1
//: ask 5 => 10
//: refuse 2 naming policy
//: ask 5 => 10
#if FIX
struct Policy {
#if FIX == 2
    virtual long fee(long x);
#endif
    virtual long price(long x);
};
#if FIX == 2
long Policy::fee(long) { return 1; }
#endif
long Policy::price(long x) { return 2 * x; }
Policy *policy;
#endif
extern "C" long answer(long x)
{
#if FIX
    if (!policy) policy = new Policy;
    x = policy->price(x);
#endif
#if FIX == 2
    x += policy->fee(x);
#endif
    return x;
}
