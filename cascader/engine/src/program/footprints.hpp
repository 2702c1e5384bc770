// The bytes that boxes of a feature map occupy, and whether two such sets meet. Answers are exact.
#pragma once

#include <cstdlib>

#include "steps.hpp"

struct Box {
    Range rows, columns, channels;
};

// A run of bytes, repeated along up to three axes.
struct Patch {
    struct Repeat {
        Int stride, more;  // runs after the first
    };
    Range bytes;  // from its lowest to its highest
    Int run_bytes;
    array<Repeat, 3> repeats;

    bool meets(const Patch& other) const {
        if (!bytes.meets(other.bytes)) return false;
        // The distances from a run of ours to a run of theirs are a lattice. Is any near enough?
        array<Repeat, 6> axes;
        Int count = 0, extent = 0;
        for (const Patch* patch : {this, &other})
            for (Repeat own : patch->repeats) {
                if (!own.stride || own.more <= 0) continue;
                extent += own.stride * own.more;
                Int at = 0;
                while (at < count && axes[at].stride > own.stride) ++at;
                if (at < count && axes[at].stride == own.stride) {
                    axes[at].more += own.more;
                    continue;
                }
                for (Int later = count++; later > at; --later) axes[later] = axes[later - 1];
                axes[at] = own;
            }
        Int least = other.bytes.start - (bytes.stop - run_bytes);
        return hits(axes.data(), count, extent, 1 - other.run_bytes - least, run_bytes - 1 - least);
    }

private:
    static bool hits(const Repeat* axes, Int count, Int extent, Int low, Int high) {
        if (!count) return low <= 0 && 0 <= high;
        auto [stride, more] = axes[0];
        Int inner = extent - stride * more, most = min(more, floor_div(high, stride));
        for (Int n = max<Int>(ceil_div(low - inner, stride), 0); n <= most; ++n)
            if (hits(axes + 1, count - 1, inner, low - n * stride, high - n * stride)) return true;
        return false;
    }
};

// One patch for each tile that a box lies in. In bricks, its channels must start at a brick.
class Footprint {
public:
    Footprint() = default;
    Footprint(const FeatureMap& map, Int base)
        : Footprint(map, base,
                    {{0, map.shape.height}, {0, map.shape.width}, {0, map.shape.depth}}) {}

    Footprint(const FeatureMap& map, Int base, const Box& box) {
        auto& [height0, height1, width0, offsets] = map.tiles;
        for (Int side : {0, 1}) {
            Range columns = side ? Range{max(box.columns.start, width0), box.columns.stop}
                                 : Range{box.columns.start, min(box.columns.stop, width0)};
            Int split = side ? height1 : height0;
            for (Int below : {0, 1}) {
                Range rows = below ? Range{max(box.rows.start, split), box.rows.stop}
                                   : Range{box.rows.start, min(box.rows.stop, split)};
                if (rows.size() <= 0 || columns.size() <= 0) continue;
                Int corner = base + offsets[side + 2 * below] +
                             (rows.start - below * split) * map.stride_y +
                             (columns.start - side * width0) * map.stride_x;
                add(map, corner, rows.size(), columns.size(), box.channels);
            }
        }
    }

    const Patch* begin() const { return patches_.data(); }
    const Patch* end() const { return patches_.data() + count_; }

    Range hull() const {
        Range all{NEVER, -NEVER};
        for (const Patch& each : *this)
            all = {min(all.start, each.bytes.start), max(all.stop, each.bytes.stop)};
        return all;
    }

    bool meets(const Footprint& other) const {
        for (const Patch& ours : *this)
            for (const Patch& theirs : other)
                if (ours.meets(theirs)) return true;
        return false;
    }

private:
    array<Patch, 4> patches_;
    int count_ = 0;

    void add(const FeatureMap& map, Int corner, Int height, Int width, Range channels) {
        Patch& patch = patches_[count_++];
        patch.repeats = {{{map.stride_y, height - 1}, {map.stride_x, width - 1}, {0, 0}}};
        if (map.layout == Layout::Nhwc) {
            corner += channels.start * map.stride_c,
                patch.run_bytes = channels.size() * map.stride_c;
        } else {  // a last brick counts whole: nothing else may live in its spare channels
            corner += channels.start / BRICK * map.stride_c, patch.run_bytes = map.stride_x;
            patch.repeats[2] = {map.stride_c, (channels.stop - 1) / BRICK - channels.start / BRICK};
        }
        patch.bytes = {corner, corner + patch.run_bytes};
        for (auto& [stride, more] : patch.repeats) {
            (stride < 0 ? patch.bytes.start : patch.bytes.stop) += stride * more;
            stride = std::abs(stride);
        }
    }
};
