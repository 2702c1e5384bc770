// Expands an encoded weight stream into the weights in the order that the NPU consumes them.
//
// Arm's own decoder ends the process on a corrupt stream, and a checker must survive any bytes.
// This serves the checker, so it shares nothing with the planner.
//
// A stream is a sequence of slices, least significant bit first. A slice holds Golomb-Rice coded
// indices into a palette and, optionally, the length of the run of zeros after each. It is cut into
// rounds: some unary quotients of either kind, then the remainders that belong to the round before.
#pragma once

#include <bit>
#include <span>
#include <string_view>

#include "../basics.hpp"

namespace weight_stream {

constexpr Int END = 7, NO_ZERO_RUNS = 6;  // in place of the bits in a run's remainder
constexpr Int PLAIN = 7;     // in place of the bits in an index's remainder: there is no quotient
constexpr Int MAX_LEAD = 8;  // indices wait while they are this many ahead of the runs
constexpr Int MAX_INDEX = 511;

using Weights = vector<std::int16_t>;

class Bits {
public:
    explicit Bits(std::string_view bytes) : rest_(bytes) {}

    bool are_left() const { return held_ || !rest_.empty(); }
    void skip_to_byte() { take(held_ % 8); }
    Int take(Int count) {  // at most 15
        for (; held_ < count; held_ += 8, rest_.remove_prefix(1)) {
            if (rest_.empty()) throw Refusal("they end within a slice");
            word_ |= Int{static_cast<std::uint8_t>(rest_.front())} << held_;
        }
        Int field = word_ & ((Int{1} << count) - 1);
        word_ >>= count, held_ -= count;
        return field;
    }

private:
    std::string_view rest_;
    Int word_ = 0, held_ = 0;
};

struct Palette {
    Int direct_offset;  // indices past the entries count on from this value
    Int entry_bits;
    bool zero_runs;
    vector<Int> entries;

    Palette(Bits& bits, bool zero_runs) : zero_runs(zero_runs) {
        direct_offset = bits.take(5);
        Int last = bits.take(5);
        entry_bits = bits.take(3) + 2;
        entries.resize(last ? last + 1 : 0);
        for (Int& entry : entries) entry = bits.take(entry_bits);
    }
    Int index_bits() const {
        return entries.empty() ? entry_bits : Int(std::bit_width(entries.size() - 1));
    }
    std::int16_t weight(Int index) const {
        if (index > MAX_INDEX) throw Refusal("an index has more than nine bits");
        Int direct = index - length(entries);
        Int code = direct < 0 ? entries[index] : direct + direct_offset;
        return static_cast<std::int16_t>(code & 1 ? -(code >> 1) : code >> 1);
    }
};

// A slice's indices, or its runs, while they are read.
struct Symbols {
    Int count, remainder_bits;
    Int slots;                                    // unary positions in a round
    vector<Int> values = vector<Int>(count + 1);  // the last gathers the slots that pad a round
    Int begun = 0;                                // the first so many have their quotients
    Int complete = 0;                             // the first so many have their remainders

    std::span<const Int> all() const { return std::span(values).first(count); }
    void add_slot(Int amount, bool ends) {
        values[begun] += amount << remainder_bits;
        begun = min(begun + ends, count);
    }
    void take_remainders(Bits& bits, Int stop) {
        while (complete < stop) values[complete++] += bits.take(remainder_bits);
    }
};

struct Slice {
    Symbols indices, runs;
    bool plain;
    bool truncated;  // no quotient exceeds 2, so each slot ends one

    // An index's slot has a first bit that adds one and, if that is set, a second that does too.
    void take_round(Bits& bits) {
        Int old_indices = indices.begun, old_runs = runs.begun;
        bool has_indices =
            old_indices < indices.count && (!runs.count || old_indices - old_runs < MAX_LEAD);
        Int firsts = has_indices && !plain ? bits.take(indices.slots) : 0;
        if (old_runs < runs.count && old_indices >= old_runs)
            for (Int slot = 0, unary = bits.take(runs.slots); slot < runs.slots; ++slot)
                runs.add_slot(unary >> slot & 1, !(unary >> slot & 1));
        Int seconds = bits.take(std::popcount(static_cast<unsigned>(firsts)));
        for (Int slot = 0; has_indices && slot < indices.slots; ++slot) {
            Int first = firsts >> slot & 1, second = seconds & first;
            seconds >>= first;
            indices.add_slot(first + second, truncated | !second);
        }
        indices.take_remainders(bits, old_indices);
        runs.take_remainders(bits, old_runs);
    }
    bool is_complete() const {
        return indices.complete == indices.count && runs.complete == runs.count;
    }
};

inline Slice take_header(Bits& bits, Int run_bits, optional<Palette>& palette) {
    Int count = bits.take(15) + 1, index_bits = bits.take(3);
    bool truncated = bits.take(1), fresh = bits.take(1), zero_runs = run_bits != NO_ZERO_RUNS;
    if (fresh) palette.emplace(bits, zero_runs);
    if (!palette || palette->zero_runs != zero_runs) throw Refusal("a slice has no palette");
    if (run_bits == 4 || run_bits == 5 || index_bits == 6)
        throw Refusal("a slice has a reserved coding");
    bool plain = index_bits == PLAIN;
    if (plain) index_bits = palette->index_bits();
    Int runs = zero_runs ? count + fresh : 0;  // a new palette may open with zeros
    return {{count, index_bits, plain && index_bits > 5 ? 8 : 12},
            {runs, run_bits, run_bits < 3 ? 12 : 8},
            plain,
            truncated};
}

inline void append(Weights& weights, const Slice& slice, const Palette& palette, Int most) {
    auto runs = slice.runs.all();
    Int position = length(weights), total = position + slice.indices.count;
    for (Int run : runs) total += run;
    if (total > most) throw Refusal("there are more than the operation takes");
    weights.resize(total);
    auto run = runs.begin();
    if (length(runs) > slice.indices.count) position += *run++;
    for (Int index : slice.indices.all()) {
        weights[position++] = palette.weight(index);
        if (run != runs.end()) position += *run++;
    }
}

// More than `most` weights is a Refusal, like every other flaw.
inline Weights expand(std::string_view stream, Int most) {
    Weights weights;
    optional<Palette> palette;
    for (Bits bits(stream); bits.are_left();) {
        Int run_bits = bits.take(3);
        if (run_bits == END) {
            bits.skip_to_byte(), palette.reset();
            continue;
        }
        Slice slice = take_header(bits, run_bits, palette);
        while (!slice.is_complete()) slice.take_round(bits);
        append(weights, slice, *palette, most);
    }
    return weights;
}

}  // namespace weight_stream
