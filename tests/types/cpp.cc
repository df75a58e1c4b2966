// Changes of C++ types. Each section is one case; tests/type_rules.rs gives the format.

//= refuse base-added: Account Audited
struct Audited { long changes; };
struct Account NEW(: Audited) { long balance; };
extern "C" long answer(Account *account) { return account->balance; }

//= refuse bases-swapped: Both moved
struct Left { long value; };
struct Right { long value; };
struct Both : OLD(Left, Right) NEW(Right, Left) {};
extern "C" long answer(Both &both) { return both.Left::value; }

//= refuse base-becomes-virtual: Derived virtual
struct Base { long value; };
struct Derived : NEW(virtual) Base { Derived(); virtual long get(); };
Derived::Derived() {}
long Derived::get() { return value; }
extern "C" long answer(Derived &derived) { return derived.get(); }

//= refuse field-of-a-base: Base extra
struct Base { NEW(int extra;) int id; };
struct Derived : Base { long value; };
extern "C" long answer(Derived *derived) { return derived->value + FIX; }

//= refuse virtual-appended: Shape perimeter
struct Shape { virtual long area(); NEW(virtual long perimeter();) };
long Shape::area() { return 1; }
NEW(long Shape::perimeter() { return 4; })
extern "C" long answer(Shape *shape) { return shape->area() NEW(+ shape->perimeter()); }

//= refuse override-added: Square area
struct Shape { virtual long area(); virtual long sides(); };
struct Square : Shape { long sides() override; NEW(long area() override;) };
long Shape::area() { return 1; }
long Shape::sides() { return 0; }
long Square::sides() { return 4 + FIX; }
NEW(long Square::area() { return 16; })
extern "C" long answer(Square *square) { return square->area(); }

//= refuse overloads-swap-slots: Sink put
struct Sink { OLD(virtual long put(long); virtual long put(double);) NEW(virtual long put(double); virtual long put(long);) };
long Sink::put(long x) { return x; }
long Sink::put(double x) { return x * 2; }
extern "C" long answer(Sink *sink) { return sink->put(1L) + 1; }

//= refuse destructor-changes-passing: passing
struct Handle { long fd; NEW(~Handle();) };
NEW(Handle::~Handle() {})
extern "C" long answer(Handle handle) { return handle.fd + FIX; }

//= refuse element-of-a-vector: Order
#include <vector>
struct Order { NEW(long discount;) long price; };
#ifdef OTHER
std::vector<Order> orders;
#else
extern "C" long answer(std::vector<Order> &orders) { return orders[0].price; }
#endif

//= refuse value-in-a-map: Order price
#include <map>
struct Order { OLD(long price, count;) NEW(long count, price;) };
std::map<long, Order> *orders;
extern "C" long answer(long) { return orders->begin()->second.price; }

//= refuse template-argument-changed: Book prices
template <class T> struct List { void *items; };
struct Book { List<OLD(int) NEW(float)> prices; };
extern "C" long answer(Book *book) { return !book->prices.items + FIX; }

//= refuse duration-unit-changed: Lease length
#include <chrono>
struct Lease { std::chrono::OLD(seconds) NEW(milliseconds) length; };
extern "C" long answer(Lease *lease) { return std::chrono::milliseconds(lease->length).count(); }

//= refuse enumerator-argument-changed: Road length
enum class Unit { metres, feet };
template <Unit unit> struct Length { long count; };
struct Road { Length<Unit::OLD(metres) NEW(feet)> length; };
extern "C" long answer(Road *road) { return road->length.count + FIX; }

//= refuse comparator-changed: Book prices
#include <set>
struct Book { std::set<long, std::OLD(less) NEW(greater)<long>> prices; };
extern "C" long answer(Book *book, long price) { return book->prices.count(price); }

//= refuse template-behind-void-pointer: Slot value
template <class T> struct Slot { T value; long uses; };
extern "C" long answer(void *data) { auto *slot = static_cast<Slot<OLD(long) NEW(double)> *>(data); return slot->value; }

//= refuse container-behind-void-pointer: vector
#include <vector>
void *saved;
std::vector<int> *others;
extern "C" long other(long x) { return (*others)[x]; }
extern "C" long answer(long x) { auto &values = *static_cast<std::vector<OLD(int) NEW(long)> *>(saved); return values[x]; }

//= refuse scoped-enum-widens: net::State
namespace net { enum class State : OLD(char) NEW(int) { idle, open }; }
extern "C" long answer(net::State *state) { return long(*state) + FIX; }

//= refuse result-of-a-method: total double
struct Cart { long sum; OLD(long) NEW(double) total() const; };
KEEP OLD(long) NEW(double) Cart::total() const { return sum; }
extern "C" long answer(Cart *cart) { return cart->total(); }

//= refuse stored-lambda-captures-more: captures
#include <functional>
std::function<long(long)> stored;
extern "C" void keep(long a, long b) { stored = [a NEW(, b)](long x) { return x * a NEW(+ b); }; }
extern "C" long answer(long x) { return stored(x); }

//= refuse stored-lambda-unoptimised: captures
//: flags -O0
#include <functional>
std::function<long(long)> stored;
extern "C" void keep(long a, long b) { stored = [OLD(a, b) NEW(b, a)](long x) { return x * a + b; }; }
extern "C" long answer(long x) { return stored(x); }

//= refuse returned-lambda: captures
//: flags -O0
static auto adder(long a, long b) { return [OLD(a, b) NEW(b, a)](long x) { return x * a + b; }; }
extern "C" long answer(long x) { return adder(x, 2)(3); }

//= refuse lambda-behind-a-c-callback: captures
//: flags -O0
void (*callback)(void *);
void *context;
template <class F> void enrol(F f) { context = new F(f); callback = [](void *p) { (*static_cast<F *>(p))(); }; }
long total;
extern "C" long answer(long a, long b) { enrol([OLD(a, b) NEW(b, a)] { total += a - b; }); return total; }

//= refuse coroutine-keeps-more: suspended
//: cc g++
//: flags -O2 -std=c++20
#include <coroutine>
struct Task {
    struct promise_type {
        Task get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
        std::suspend_always initial_suspend() { return {}; }
        std::suspend_always final_suspend() noexcept { return {}; }
        void return_void() {}
        void unhandled_exception() {}
    };
    std::coroutine_handle<> handle;
};
long total;
Task work(long x) { NEW(long before = total;) co_await std::suspend_always{}; total += x NEW(+ before); }
extern "C" long answer(long x) { work(x).handle.resume(); return total; }

//= refuse local-struct-cast-to-a-reference: State
extern "C" long answer(void *data) {
    struct State { NEW(long extra;) long count; };
    State &state = *static_cast<State *>(data);
    volatile State copy;
    return copy.count = ++state.count;
}

//= refuse thrown-type: Failure
struct Failure { NEW(long line = 7;) long code; Failure(long code) : code(code) {} };
extern "C" long answer(long x) { if (x < 0) throw Failure(x); return x; }

//= refuse through-a-cast-alone: Session
struct Session { NEW(long flags;) long retries; };
extern "C" long answer(void *data) { return static_cast<Session *>(data)->retries; }

//= refuse through-new-alone: Session
struct Session { NEW(long flags;) long retries; };
void *saved;
Session *unused;
extern "C" long answer(long x) { saved = new Session{NEW(1,) x}; return 0; }

//= refuse class-described-in-another-file: Account
struct Account { virtual ~Account(); NEW(long limit;) long balance; };
#ifdef OTHER
Account::~Account() {}
#else
extern "C" long answer(Account *account) { return account->balance; }
#endif

//= accept class-described-in-another-file
struct Account { virtual ~Account(); long limit, balance; };
#ifdef OTHER
Account::~Account() {}
#else
extern "C" long answer(Account *account) { return account->balance NEW(+ account->limit); }
#endif

//= accept lambda-within-a-call
#include <algorithm>
extern "C" long answer(long *values, long count, long pivot) {
    std::sort(values, values + count, [NEW(pivot)](long a, long b) { return OLD(a < b) NEW((a ^ pivot) < (b ^ pivot)); });
    return values[0];
}

//= accept lambda-within-a-call-unoptimised
//: flags -O0
#include <algorithm>
extern "C" long answer(long *values, long count, long low, long high) {
    return std::count_if(values, values + count, [low NEW(, high)](long x) { return x > low NEW(&& x < high); });
}

//= accept local-container-changes-its-arguments
//: forms unit
#include <set>
extern "C" long answer(void *data, long x) {
    using Sorted = std::set<long, std::OLD(less) NEW(greater)<long>>;
    Sorted sorted{x, data != nullptr};
    const Sorted &view = sorted;
    return *view.begin();
}

//= accept element-renamed
#include <vector>
struct OLD(Order) NEW(Purchase) { long price; };
struct Book { std::vector<OLD(Order) NEW(Purchase)> orders; } spare;
extern "C" long answer(Book *book) { return book->orders[0].price + FIX; }

//= accept members-that-take-no-room
struct Account {
    OLD(private:) long balance;
public:
    NEW(static long accounts; static constexpr int limit = 3; using Money = long; struct Nested { int x; };)
    NEW(long doubled() const { return 2 * balance; })
    long get();
};
KEEP long Account::get() { return OLD(balance) NEW(doubled()); }
extern "C" long answer(Account *account) { return account->get(); }

//= accept namesakes-in-namespaces
namespace a { struct State { long count; }; }
namespace b { struct State { char name[3]; double count; }; }
b::State other;
extern "C" long answer(void *data) { auto *state = static_cast<a::State *>(data); return state->count + FIX; }

//= accept the-standard-library
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <unordered_map>
#include <tuple>
#include <vector>
struct Node { virtual ~Node(); virtual long weight() const; long Node::*field; long (Node::*method)() const; };
Node::~Node() {}
long Node::weight() const { return 1; }
struct Server {
    std::mutex lock;
    std::unordered_map<std::string, std::shared_ptr<Node>> nodes;
    std::map<long, std::vector<std::tuple<long, std::string>>> rows;
    std::function<long(const std::string &)> hook;
    std::unique_ptr<Node> spare;
};
extern "C" long answer(Server &server, std::string key) {
    std::lock_guard<std::mutex> guard(server.lock);
    std::ostringstream text;
    text << key NEW(<< server.rows[1].size());
    NEW(std::vector<std::pair<std::string, int>> seen{{key, 1}}; key = seen.back().first;)
    return server.hook(text.str()) + server.nodes[key]->weight();
}
