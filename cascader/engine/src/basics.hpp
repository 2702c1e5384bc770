// Integers, shapes and small containers that all of the engine uses.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

// Names the fields that cross to and from Python, in their order. See wire.hpp.
#define FIELDS(...)                                          \
    static constexpr const char* field_names = #__VA_ARGS__; \
    auto fields() { return std::tie(__VA_ARGS__); }          \
    auto fields() const { return std::tie(__VA_ARGS__); }

using std::array, std::max, std::min, std::nullopt, std::optional, std::pair, std::vector;
using Int = std::int64_t;

constexpr Int BRICK = 16;      // channels in one brick of NHCWB16
constexpr Int ALIGNMENT = 16;  // bytes; of bricks, weights and DMA transfers
constexpr Int NEVER = Int{1} << 62;
constexpr double ENDLESS = std::numeric_limits<double>::infinity();

// What the user must mend. Python raises it as an InputError.
struct Refusal : std::runtime_error {
    using std::runtime_error::runtime_error;
};

inline Int floor_div(Int dividend, Int divisor) {
    if (divisor == 1) return dividend;
    if (divisor <= 0) throw Refusal("A step has a size or a stride that is not positive.");
    return dividend / divisor - (dividend % divisor < 0);
}
inline Int modulo(Int value, Int divisor) { return value - floor_div(value, divisor) * divisor; }
inline Int ceil_div(Int dividend, Int divisor) { return -floor_div(-dividend, divisor); }
inline Int round_up(Int value, Int unit) { return ceil_div(value, unit) * unit; }

// The library's `ceil` is a call on most processors, and costing a block takes a dozen.
inline double ceiling(double value) {
    double whole = static_cast<double>(static_cast<Int>(value));
    return whole + (whole < value);
}

template <class Items>
Int length(const Items& items) {
    return static_cast<Int>(items.size());
}

template <class Items, class Item>
bool contains(const Items& items, const Item& item) {
    return std::find(items.begin(), items.end(), item) != items.end();
}

// Stable, so that every standard library gives the same plan.
template <class Items, class Key>
void sort_by(Items& items, Key key) {
    auto is_before = [&](const auto& a, const auto& b) { return key(a) < key(b); };
    if (items.size() > 16) return std::stable_sort(items.begin(), items.end(), is_before);
    for (auto item = items.begin(); item != items.end(); ++item)  // which allocates nothing
        std::rotate(std::upper_bound(items.begin(), item, *item, is_before), item, item + 1);
}

struct Range {  // half open
    Int start = 0, stop = 0;
    FIELDS(start, stop)

    Int size() const { return stop - start; }
    bool meets(Range other) const { return start < other.stop && other.start < stop; }
    bool operator==(const Range&) const = default;
};

struct Shape {
    Int height = 0, width = 0, depth = 0;
    FIELDS(height, width, depth)

    Int elements() const { return height * width * depth; }
    Int operator[](Int axis) const { return axis == 0 ? height : axis == 1 ? width : depth; }
    bool operator==(const Shape&) const = default;
};

struct Padding {
    Int top = 0, left = 0, bottom = 0, right = 0;
    FIELDS(top, left, bottom, right)
};

// Output position p reads `span` positions of the upscaled input from `p * stride - padding`.
struct Reach {
    Int extent = 0, stride = 1, span = 1, padding = 0, upscale = 1;
    FIELDS(extent, stride, span, padding, upscale)

    Range window(Range outputs) const {
        return {outputs.start * stride - padding, (outputs.stop - 1) * stride + span - padding};
    }
    Range needed(Range outputs) const {
        auto [low, high] = window(outputs);
        return {max<Int>(floor_div(low, upscale), 0), min(ceil_div(high, upscale), extent)};
    }
    // How far the windows reach before and after the input.
    Range padded(Range outputs) const {
        auto [low, high] = window(outputs);
        return {max<Int>(-low, 0), max<Int>(high - extent * upscale, 0)};
    }
    // With both axes numbered from their far end.
    Reach mirrored(Int outputs) const {
        return {extent, stride, span, window({0, outputs}).stop - extent * upscale, upscale};
    }
    // A step must read something, and an upscaled one must start on a stored position.
    bool can_cut(Int outputs) const {
        return max(padding, mirrored(outputs).padding) < span && modulo(padding, upscale) == 0;
    }
    Int halo() const { return max<Int>(span - stride, 0); }
};

struct Reaches {
    Reach rows, columns, channels;
    FIELDS(rows, columns, channels)
};

// Results that are worked out once. References to them stay valid.
using Key = vector<Int>;

struct KeyHash {
    std::size_t operator()(const Key& key) const {
        std::uint64_t hash = 0;
        for (Int each : key) hash = (hash ^ hash >> 29 ^ each) * 0x9E3779B97F4A7C15;
        return hash ^ hash >> 32;
    }
};

template <class Value>
class Memo {
public:
    template <class Make>
    Value& at(const Key& key, Make make) {
        auto found = known_.find(key);
        if (found != known_.end()) return found->second;
        Key own = key;  // `make` may use the caller's for another question
        Value value = make();
        return known_.emplace(std::move(own), std::move(value)).first->second;
    }

private:
    std::unordered_map<Key, Value, KeyHash> known_;
};
