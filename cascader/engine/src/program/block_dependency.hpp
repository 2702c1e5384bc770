// How far a kernel may run into the one before it.
//
// The NPU visits output blocks depth first, then across, then down. It loads each block's input in
// one job, or when it sums over channels in one job per slab of them. A block dependency of n lets
// job j start while the last n - j blocks of the kernel before are still unwritten:
//
//     kernel before   ... 2 1 0 |            counted back from its last block
//     this kernel               | 0 1 2 ...  job j may not read block b if j + b < n
//
// Only reads after writes matter, since loads and stores each stay in order.
#pragma once

#include "footprints.hpp"

// A shape cut into boxes, in the order in which the NPU visits blocks.
class Grid {
public:
    Grid(Shape shape, Shape cell)
        : shape_(shape),
          cell_(cell),
          across_(ceil_div(shape.width, cell.width)),
          deep_(ceil_div(shape.depth, cell.depth)),
          count_(ceil_div(shape.height, cell.height) * across_ * deep_) {}

    Int count() const { return count_; }

    Box operator[](Int index) const {
        auto along = [&](Int axis, Int n) {
            return Range{n * cell_[axis], min((n + 1) * cell_[axis], shape_[axis])};
        };
        Int plane = floor_div(index, deep_), row = floor_div(plane, across_);
        return {along(0, row), along(1, plane - row * across_), along(2, index - plane * deep_)};
    }

private:
    Shape shape_, cell_;
    Int across_, deep_, count_;
};

// The last blocks that a kernel writes.
class LastBlocks {
public:
    const Step& step;

    LastBlocks(const Program& program, const Step& kernel)
        : step(kernel), program_(program), grid_(kernel.computed(), kernel.block) {}

    Int count() const { return grid_.count(); }

    // The largest dependency up to `most` with which none of so many jobs reads an unwritten block.
    template <class JobAt>
    Int clear_run(const FeatureMap& read, Int jobs, JobAt job_at, Int most) {
        for (Int job = 0; job < min(jobs, most); ++job) {
            Footprint loaded(read, program_.base_of(read.buffer), job_at(job));
            for (Int back = 0; back < min(most - job, count()); ++back)
                if (block(back).meets(loaded)) most = job + back;
        }
        return most;
    }

private:
    const Program& program_;
    Grid grid_;
    vector<Footprint> known_;

    const Footprint& block(Int back) {
        if (back == length(known_))
            known_.emplace_back(*step.ofm, program_.base_of(step.ofm->buffer),
                                grid_[count() - 1 - back]);
        return known_[back];
    }
};

// The most that is safe for one input. Any but the first is read like an elementwise operand.
inline Int safe_dependency(const Npu& npu, LastBlocks& before, const Step& step, Int operand) {
    const Workload& workload = *step.workload;
    bool is_filter = workload.kind == Kind::Matmul && operand == 1;
    if (workload.resampling || is_filter)
        return 0;  // these do not read in the order of their blocks
    const FeatureMap& read = step.inputs[operand];
    Shape computed = step.computed(), block = step.block;
    Reaches reaches = operand ? Workload::elementwise_reaches(read.shape, computed)
                              : workload.reaches(step.padding, read.shape, computed);
    Int depth = step.inputs[0].shape.depth, slab = step.its_mode().input_depth;
    Int slabs = slab ? ceil_div(depth, slab) : 1;
    if (slab && !npu.reloads_input) block.depth = computed.depth;
    Grid blocks(computed, block);
    auto job_at = [&](Int job) {
        auto [rows, columns, channels] = blocks[floor_div(job, slabs)];
        Int first = modulo(job, slabs) * slab;
        Range deep = slab && !operand ? Range{first, min(first + slab, depth)}
                                      : reaches.channels.needed(channels);
        return Box{reaches.rows.needed(rows), reaches.columns.needed(columns), deep};
    };
    return before.clear_run(read, blocks.count() * slabs, job_at, npu.max_block_dependency);
}
