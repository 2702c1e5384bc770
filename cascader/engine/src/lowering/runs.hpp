// What is known of a cascade before any address is: its stripes, blocks and slices of weights.
#pragma once

#include "../schedule/overlap.hpp"
#include "../schedule/pieces.hpp"

// How one stage runs in its cascade.
struct StageWork {
    Shape stripe;
    BlockChoices* choices = nullptr;  // this and the next only on the NPU
    const Block* block = nullptr;
    const vector<WeightSlice>* slices = nullptr;
    Int buffer_bytes = 0;    // for the largest of those, or for its constant operand
    double load_cycles = 0;  // of loading that fit beside one step
};

class Run {
public:
    Interleaving weave;
    vector<Overlap> overlaps;

    explicit Run(Interleaving its_weave)
        : weave(std::move(its_weave)),
          overlaps(overlaps_of(weave)),
          work_(weave.last + 1 - weave.first) {}

    const StageWork& work(Int index, bool buffered) {
        auto& known = work_.at(index - weave.first)[buffered];
        return known ? *known : known.emplace(worked_out(index, buffered));
    }

    Int room_bytes(const vector<Int>& buffered) {
        Int size = 0;
        for (Int index : buffered) size += work(index, true).buffer_bytes;
        return size;
    }

private:
    vector<array<optional<StageWork>, 2>> work_;

    StageWork worked_out(Int index, bool buffered) const {
        const Problem& problem = weave.problem;
        const Device& device = problem.device;
        const Stage& stage = problem.stage(index);
        StageWork work{largest_step(weave, index)};
        if (!stage.workload) return work;
        work.choices = &blocks_for(problem, index, &weave, buffered);
        work.block = &work.choices->best(work.stripe);
        if (stage.has_filter()) {
            Key key = {work.block->mode - stage.workload->modes.data(), work.block->shape.depth,
                       work.stripe.depth};
            work.slices = &stage.slicings.at(key, [&] {
                return ask<vector<WeightSlice>>("weight_slices", stage.part, key[0], key[1],
                                                key[2]);
            });
            for (const WeightSlice& slice : *work.slices)
                work.buffer_bytes = max(work.buffer_bytes, slice.home.size);
        } else if (const Access* constant = problem.constant_of(index)) {
            work.buffer_bytes = problem.storage(*constant).size;
        }
        const Pace& pace = work.block->pace;
        double busy =
            pace.external_cycles + command_cost(device, TYPICAL_COMMAND_BYTES).fetch.bus_cycles;
        double paced = work.block->cycles - head_start(pace, pace, 1);
        work.load_cycles =
            bus_share(paced, busy) / (1 - crowding(load_share(device) + pace.sram_cycles / paced));
        return work;
    }
};

// The schedules of one frontier have most cascades in common, so each is worked out once.
class Runs {
public:
    const Problem& problem;

    explicit Runs(const Problem& its_problem) : problem(its_problem) {}

    // None if the stages cannot run that way, as one that runs whole on the CPU cannot.
    Run* of(const Stretch& stretch) {
        auto& run = known_.at(stretch.key(), [&] {
            Interleaving weave(problem);
            return weave.become(stretch) ? std::make_unique<Run>(std::move(weave)) : nullptr;
        });
        return run.get();
    }

    // The same in the other direction, if that can also overlap in no larger rings.
    Run* reverse_of(const Run& run) {
        const Interleaving& asked = run.weave;
        if (run.overlaps.empty() || run.overlaps[0].in_place) return nullptr;
        Run* reverse = of({asked.first, asked.last, asked.tiling.turned()});
        if (!reverse || reverse->weave.block.size > asked.block.size) return nullptr;
        // Upwards is asked for only where it gains, which turning back must not undo.
        if (asked.tiling.upward && reverse->weave.stripes() > asked.stripes()) return nullptr;
        for (Int index = asked.first; index <= asked.last; ++index)
            if (asked.lane(index).ring.has_value() != reverse->weave.lane(index).ring.has_value())
                return nullptr;
        return reverse;
    }

private:
    Memo<std::unique_ptr<Run>> known_;
};

inline Int count_passes(const Problem& problem, const Cascade& cascade) {
    Int depth = cascade.tiling.depth;
    return depth ? ceil_div(problem.stage(cascade.last).shape().depth, depth) : 1;
}
