// A variable points to the old table, and would go on doing so.
//: refuse naming prices current
static const long prices[] = {10, 20 + FIX};
static const long *volatile current = prices;

long answer(long x) { return current[x & 1] + prices[x & 1]; }
