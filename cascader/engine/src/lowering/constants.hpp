// The buffers of a program, the homes of its constants, and the lookup tables that the NPU holds.
#pragma once

#include "../schedule/problem.hpp"

enum class Holding { Whole, Rolling, Recompute };
inline auto names_of(Holding) { return array{"whole", "rolling", "recompute"}; }

struct Encoding {
    Int part;
    Range channels;
    Int block_depth, mode;
    FIELDS(part, channels, block_depth, mode)
};

struct Buffer {
    optional<Int> tensor;
    Memory memory;
    Int offset, size;
    Holding mode = Holding::Whole;
    Layout layout = Layout::Nhwc;
    optional<Shape> shape = {};
    optional<Encoding> encoding = {};
    FIELDS(tensor, memory, offset, size, mode, layout, shape, encoding)
};

// Equal constants share a home. It appends a buffer for each that it has not seen.
class Flash {
public:
    Int encoded_weight_bytes = 0;  // without scales, and counting weights that Parts share once

    explicit Flash(vector<Buffer>& buffers) : buffers_(buffers) {}

    // The address of a constant that is read as a feature map. Its buffer is the caller's.
    Int offset_of(const Constant& operand) {
        auto [known, is_new] = operands_.try_emplace(operand.contents, next_offset_);
        if (is_new) reserve(operand.size);
        return known->second;
    }

    Span home_of(const Constant& constant, optional<Encoding> encoding = {}) {
        auto [known, is_new] =
            homes_.try_emplace(constant.contents, Span{length(buffers_), 0, constant.size});
        if (is_new) {
            buffers_.push_back(
                {constant.tensor, Memory::Flash, reserve(constant.size), constant.size});
            buffers_.back().encoding = encoding;
        }
        return known->second;
    }

    Span home_of(const WeightSlice& slice, Encoding encoding) {
        if (counted_.try_emplace(slice.weights_key).second)
            for (auto [_, size] : slice.weights) encoded_weight_bytes += size;
        return home_of(slice.home, encoding);
    }

private:
    vector<Buffer>& buffers_;
    std::unordered_map<Int, Span> homes_;
    std::unordered_map<Int, Int> operands_, counted_;
    Int next_offset_ = 0;

    Int reserve(Int size) {
        return std::exchange(next_offset_, next_offset_ + round_up(size, ALIGNMENT));
    }
};

// It has room for eight small tables.
class TableMemory {
public:
    struct Seat {
        Int slot;
        optional<Int>
            free_from;  // the position after the slot's last use; none if the table is there
    };

    // The step at `position` leaves it undefined.
    void lose(Int position) { held_.fill(TABLE_BUFFER), free_from_.fill(position + 1); }

    Seat use(Span table, Int position) {
        Int count = std::clamp<Int>(table.length / TABLE_SLOT_BYTES, 1, SLOTS), best = 0;
        auto rank = [&](Int slot) {
            bool is_absent = std::count(&held_[slot], &held_[slot] + count, table.buffer) < count;
            return pair(is_absent, *std::max_element(&free_from_[slot], &free_from_[slot] + count));
        };
        // A large table is addressed from the start of the table memory.
        for (Int slot = 1; slot < SLOTS && count == 1; ++slot)
            if (rank(slot) < rank(best)) best = slot;
        auto [is_absent, free_from] = rank(best);
        std::fill_n(&held_[best], count, table.buffer),
            std::fill_n(&free_from_[best], count, position + 1);
        return {best, is_absent ? optional(free_from) : nullopt};
    }

    TableMemory() { lose(-1); }

private:
    static constexpr Int SLOTS = TABLE_BYTES / TABLE_SLOT_BYTES;
    array<Int, SLOTS> held_, free_from_;  // the first by the buffer of each table's home
};
