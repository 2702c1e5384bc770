// The steps into which a cascade cuts one stage, and where their operands lie.
#pragma once

#include "interleaving.hpp"

// The rows of one step in one pass, numbered from the top.
struct Piece {
    Range rows;
    Int stripe;
};

inline Range stripe_from_top(const Interleaving& weave, Int index, Int stripe) {
    Range rows = weave.lane(index).rows[stripe];
    Int height = weave.problem.stage(index).shape().height;
    return weave.tiling.upward ? Range{height - rows.stop, height - rows.start} : rows;
}

// A stage's stripes, split at each seam that its steps may not span.
template <class Visit>
void for_each_piece(const Interleaving& weave, Int index, Visit visit) {
    struct Barrier {
        const Access* access;
        const Ring* ring;
        const Reach* reach;

        Int row_in_ring(Int row) const {
            Int first = reach ? reach->needed({row, row + 1}).start : row;
            return access->origin->height + floor_div(first, access->split) - ring->phase;
        }
        // The first of some rows that lies beyond a seam, or else their end.
        Int next(Range rows) const {
            Int seam = round_up(row_in_ring(rows.start) + 1, ring->shape.height),
                row = rows.start + 1;
            if (row_in_ring(rows.stop - 1) < seam) return rows.stop;
            while (row_in_ring(row) < seam) ++row;
            return row;
        }
    };
    const Stage& stage = weave.problem.stage(index);
    array<Barrier, 6> barriers;
    int count = 0;
    auto check = [&](const Access& access, const Reach* reach) {
        const Ring* ring = weave.ring_of(access);
        if (ring && !ring->refilled && !access.wraps_in(ring->layout))
            barriers.at(count++) = {&access, ring, reach};
    };
    for (Int operand = 0; operand < length(stage.reads); ++operand)
        check(stage.reads[operand], &stage.reaches[operand].rows);
    check(stage.write(), nullptr);
    bool takes_one_row = stage.is(Kind::Matmul);
    for (Int stripe = 0; stripe < length(weave.lane(index).rows); ++stripe) {
        auto [start, stop] = stripe_from_top(weave, index, stripe);
        do {
            Int end = takes_one_row ? start + 1 : stop;
            for (int n = 0; n < count && end > start + 1; ++n) end = barriers[n].next({start, end});
            visit(Piece{{start, end}, stripe});
            start = end;
        } while (start < stop);
    }
}

// How many steps there are of each shape, the largest first.
using StepCounts = vector<pair<Shape, Int>>;

class StepCounter {
public:
    void count(StepCounts& steps, const Interleaving& weave, Int index) {
        down_.clear(), across_.clear(), steps.clear();
        for_each_piece(weave, index, [&](Piece piece) { tally(down_, piece.rows.size()); });
        for (Range band : weave.lane(index).columns) tally(across_, band.size());
        Int channels = weave.problem.stage(index).shape().depth;
        Int depth = weave.tiling.depth ? min(weave.tiling.depth, channels) : channels;
        Int slices = floor_div(channels, depth), rest = channels - slices * depth;
        for (auto [height, rows] : down_)
            for (auto [width, bands] : across_) {
                steps.push_back({{height, width, depth}, rows * bands * slices});
                if (rest) steps.push_back({{height, width, rest}, rows * bands});
            }
    }

private:
    vector<pair<Int, Int>> down_, across_;

    static void tally(vector<pair<Int, Int>>& counts, Int size) {
        auto at = counts.begin();
        while (at != counts.end() && at->first > size) ++at;
        if (at != counts.end() && at->first == size)
            ++at->second;
        else
            counts.insert(at, {size, 1});
    }
};

// A box that each of the stage's steps fits in.
inline Shape largest_step(const Interleaving& weave, Int index) {
    Shape shape{0, 0, weave.problem.stage(index).shape().depth};
    if (weave.tiling.depth) shape.depth = min(shape.depth, weave.tiling.depth);
    for (Range rows : weave.lane(index).rows) shape.height = max(shape.height, rows.size());
    for (Range band : weave.lane(index).columns) shape.width = max(shape.width, band.size());
    return shape;
}

// A stage's task with its rings in SRAM, and all other tensors in their own memory.
inline BlockChoices& blocks_for(const Problem& problem, Int index, const Interleaving* weave,
                                bool buffered) {
    const Stage& stage = problem.stage(index);
    const Access* copied = buffered ? problem.constant_of(index) : nullptr;
    auto operand = [&](const Access& access) {
        const Ring* ring = weave ? weave->ring_of(access) : nullptr;
        const Storage& storage = problem.storage(access);
        Layout layout = ring ? ring->layout : storage.layout;
        bool in_sram = ring || (copied && copied->storage == access.storage);
        Int pitch = layout == Layout::Bricks ? BRICK * access.element_bytes : access.pixel_bytes;
        return Operand{in_sram ? Memory::Sram : storage.memory, layout, pitch, access.broadcast};
    };
    Job job{stage.workload.get(), {}, operand(stage.write()), nullopt};
    for (const Access& read : stage.reads) job.inputs.push_back(operand(read));
    if (stage.has_filter()) job.weight_memory = buffered ? Memory::Sram : Memory::Flash;
    return BlockChoices::of(problem.graph->device, job);
}

// Of a stage off the NPU, as its Part gives them for these stripes.
inline Int own_cycles(const Interleaving& weave, Int index) {
    const Stage& stage = weave.problem.stage(index);
    const Lane& lane = weave.lane(index);
    Key key = {weave.tiling.depth, length(lane.rows)};
    for (auto* ranges : {&lane.rows, &lane.columns})
        for (Range each : *ranges) key.insert(key.end(), {each.start, each.stop});
    return stage.own_cycles.at(key, [&] {
        vector<Range> channels;
        cut_into(channels, stage.shape().depth,
                 weave.tiling.depth ? weave.tiling.depth : stage.shape().depth);
        return ask<Int>("striped_cycles", stage.part, lane.rows, lane.columns, channels);
    });
}
