// Both files use the same templates, whose code PIC changes; the other file has them inlined, and a thread sits in one.
//: ask 1 => 102
//: attach
//: ask 2 => 1204
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

static long count(std::map<std::string, std::vector<std::string>> &all, long x)
{
    std::ostringstream key;
    key << x;
    all[key.str()].push_back(key.str());
    std::deque<std::string> keys;
    std::unordered_map<std::string, long> sizes;
    for (auto &[name, values] : all)
        keys.push_front(name), sizes[name] = values.size();
    std::sort(keys.begin(), keys.end());
    return keys.size() * sizes[keys[0]];
}

static std::map<std::string, std::vector<std::string>> all;

#ifdef OTHER
long other(long x) { return 100 * count(all, x); }
#else
long other(long x);

static std::mutex lock;
static std::condition_variable never;

extern "C" void start()
{
    std::thread([] {
        std::unique_lock<std::mutex> held(lock);
        never.wait(held, [] { return all.size() > 99; });
    }).detach();
}

extern "C" long answer(long x) { return other(x) + 2 * count(all, x) + 1000 * FIX; }
#endif
