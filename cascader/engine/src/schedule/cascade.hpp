// The decisions that make a schedule. `cascader.schedule.cascade` explains each.
#pragma once

#include "../basics.hpp"

struct Tiling {
    Int height = 0, bands = 1, depth = 0;
    bool recompute = false, unpadded = false;
    vector<Int> heights = {};
    bool upward = false, rolls_only = false;
    FIELDS(height, bands, depth, recompute, unpadded, heights, upward, rolls_only)
    bool operator==(const Tiling&) const = default;

    bool is_whole() const { return !height && bands == 1 && !depth && !recompute && !upward; }
    bool has_passes() const { return bands > 1 || depth; }
    Int rows_of(Int stages_from_last) const {
        return stages_from_last < length(heights) ? heights[stages_from_last] : height;
    }
    Tiling turned() const {
        Tiling other = *this;
        return other.upward = !upward, other;
    }
};

// A cascade whose weights are yet to be decided.
struct Stretch {
    Int first, last;
    Tiling tiling;

    Key key() const {
        auto& [height, bands, depth, recompute, unpadded, heights, upward, rolls_only] = tiling;
        Key key = {first,          last,  height,
                   bands,          depth, recompute + 2 * unpadded + 4 * upward + 8 * rolls_only,
                   length(heights)};
        key.insert(key.end(), heights.begin(), heights.end());
        return key;
    }
};

struct Cascade {
    Int first = 0, last = 0;
    Tiling tiling = {};
    vector<Int> buffered = {};
    Int copies = 1;
    bool quiet = false;
    FIELDS(first, last, tiling, buffered, copies, quiet)
    bool operator==(const Cascade&) const = default;

    Stretch stretch() const { return {first, last, tiling}; }
    bool buffers(Int stage) const { return contains(buffered, stage); }
};

using Schedule = vector<Cascade>;

inline Key key_of(const Schedule& schedule) {
    Key key;
    for (const Cascade& each : schedule) {
        Key own = each.stretch().key();
        key.insert(key.end(), own.begin(), own.end());
        key.insert(key.end(), {each.copies, each.quiet, length(each.buffered)});
        key.insert(key.end(), each.buffered.begin(), each.buffered.end());
    }
    return key;
}

// What a schedule may be forbidden to use, as bits. `cascader.search.freedom` has the same.
namespace Technique {
constexpr Int FORKS = 1, OVERLAP = 2, IN_PLACE = 4, TILES = 8, DEPTH_SLICES = 16, PREFETCH = 32;
constexpr Int STRIPES = 64;     // any cascade but a stage on its own, in one stripe
constexpr Int REFILLING = 128;  // some rows are computed twice
constexpr Int ROLLING = 256;    // a cascade in which not all shared rows are
}  // namespace Technique
