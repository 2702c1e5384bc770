// Rings: the parts of tensors that exist at one time.
//
// A ring's last row is followed by its first. The NPU reads or writes across that seam by taking
// its box in two tiles, which Arm's compilers ask of it only in bricks, and only for some operands.
// Every other step keeps to one side: the ring's height and phase put the seam between two windows,
// and a stripe that still spans it is split there.
//
// Windows that overlap leave no such place. Their ring is then padded to bricks, or it is
// *refilled*: each stripe of its writer starts at the top again, and computes the shared rows a
// second time.
#pragma once

#include "problem.hpp"

struct Ring {
    Shape shape;
    Layout layout;
    Int size;
    Int phase;  // a row of the tensor that lies at the top
    bool refilled;
    bool transient;  // each stripe is read before any stage goes on to its next one
};

// The rings of a cascade in one piece of memory, the first to be written at its start.
//
// Transient rings share a pool, in which those of stages that are apart lie over each other.
// Rings are added from the last stage backwards, and are named by the stage that creates them.
class RingBlock {
public:
    Int size = 0;

    void clear() { size = pool_bytes_ = 0, pooled_.clear(), kept_.clear(); }

    void add(const Storage& storage, const Ring& ring) {
        if (!ring.transient) {
            kept_.push_back({storage.first, {0, ring.size}});
            size += ring.size;
            return;
        }
        Int offset = 0;
        for (bool has_moved = true; std::exchange(has_moved, false);)
            for (auto other = pooled_.rbegin();
                 other != pooled_.rend() && other->creator <= storage.last; ++other)
                if (other->bytes.meets({offset, offset + ring.size}))
                    offset = other->bytes.stop, has_moved = true;
        pooled_.push_back({storage.first, {offset, offset + ring.size}});
        Int growth = max<Int>(offset + ring.size - pool_bytes_, 0);
        pool_bytes_ += growth, size += growth;
    }

    // With each ring's creator, and its bytes from the start of the block.
    template <class Visit>
    void for_each_extent(Visit visit) const {
        Int start = 0;
        auto kept = kept_.rbegin();
        auto visit_kept_before = [&](Int stage) {
            for (; kept != kept_.rend() && kept->creator < stage; start += kept++->bytes.stop)
                visit(kept->creator, Range{start, start + kept->bytes.stop});
        };
        if (!pooled_.empty()) visit_kept_before(pooled_.back().creator);
        for (auto [creator, bytes] : pooled_)
            visit(creator, Range{start + bytes.start, start + bytes.stop});
        start += pool_bytes_;
        visit_kept_before(NEVER);
    }

private:
    struct Held {
        Int creator;
        Range bytes;
    };
    Int pool_bytes_ = 0;
    vector<Held> pooled_, kept_;
};
