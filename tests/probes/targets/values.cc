#include <string>
#include <string_view>
#include <vector>

#define KEEP __attribute__((noinline))
KEEP void use(const void *a, const void *b = nullptr, const void *c = nullptr)
{
    asm volatile("" ::"r"(a), "r"(b), "r"(c) : "memory");
}

namespace shop {
enum class Side : char { Buy, Sell };
struct Named { std::string name; };
struct Cart : Named {
    std::vector<int> prices;
    KEEP std::string label(std::string prefix, std::string_view view, Side side) const
    {
        use(&prefix, &view, &side);
        return prefix + name;
    }
};
template <class T> KEEP T twice(T value)
{
    use(&value);
    return value + value;
}
Cart cart{{"a name that is too long to be kept inside the string"}, {3, 4}};
}

extern "C" long answer(long x)
{
    return shop::cart.label("dear ", "view", shop::Side::Sell).size() + shop::twice(x) + shop::twice(0.25);
}
