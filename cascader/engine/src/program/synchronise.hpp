// Adds to a program the block dependencies and waits that make it safe, and no more.
//
// Kernels and DMA transfers run from two queues, each in order, with a few of either in flight.
// Issuing one more than that waits for the oldest. Between neighbouring kernels the block
// dependency protects reads after writes, and is never above Vela's. Wherever a transfer is
// involved, any two accesses to a byte of which one writes need a wait.
#pragma once

#include "allowance.hpp"

// The early starts that failed on this board, by whether the read is broadcast and is reshaped.
using WrongStarts = array<array<bool, 2>, 2>;

// What may be in flight, oldest first.
class Queues {
public:
    Queues(const Npu& npu, const Program& program, WrongStarts wrong)
        : npu_(npu), program_(program), wrong_(wrong) {}

    void issue(Step& step) {
        step.block_dependency = 0, step.dma_wait = step.kernel_wait = nullopt;
        if (!step.is_in_stream()) {
            dmas_.clear(), kernels_.clear(), before_ = nullptr;
            return;
        }
        step.dma_wait = wait_for(dmas_, step);
        if (step.unit == Unit::Kernel) {
            step.block_dependency = before_ ? block_dependency(*before_, step) : 0;
            before_ = &step;
            return enqueue(kernels_, step, npu_.kernels_in_flight);
        }
        step.kernel_wait = wait_for(kernels_, step);
        enqueue(dmas_, step, npu_.dmas_in_flight);
    }

private:
    const Npu& npu_;
    const Program& program_;
    WrongStarts wrong_;
    vector<const Step*> dmas_, kernels_;
    const Step* before_ = nullptr;

    static void enqueue(vector<const Step*>& queue, const Step& step, Int depth) {
        queue.push_back(&step);
        if (length(queue) > depth) queue.erase(queue.begin());
    }

    // How many of `queue` may stay in flight, if not all. The others leave it.
    optional<Int> wait_for(vector<const Step*>& queue, const Step& step) const {
        for (Int newer = 0; newer < length(queue); ++newer) {
            const Step& other = *queue[length(queue) - 1 - newer];
            if (other.unit == Unit::Dma ? conflicts(other, step) : conflicts(step, other)) {
                queue.erase(queue.begin(), queue.end() - newer);
                return newer;
            }
        }
        return nullopt;
    }

    bool conflicts(const Step& dma, const Step& other) const {
        Range target = bytes_of(dma.destination());
        if (reads(other, target) || writes(other, target)) return true;
        return std::any_of(dma.weights.begin() + 2, dma.weights.end(),
                           [&](Span read) { return writes(other, bytes_of(read)); });
    }

    Range bytes_of(Span span) const {
        Int start = program_.base_of(span.buffer) + span.offset;
        return {start, start + span.length};
    }

    bool touches(const FeatureMap& map, Range bytes) const {
        for (const Patch& tile : Footprint(map, program_.base_of(map.buffer)))
            if (tile.bytes.meets(bytes)) return true;
        return false;
    }

    bool reads(const Step& step, Range bytes) const {
        auto is_met = [&](Span span) { return bytes_of(span).meets(bytes); };
        return std::any_of(step.weights.begin() + 2 * (step.unit == Unit::Dma), step.weights.end(),
                           is_met) ||
               std::any_of(step.scales.begin(), step.scales.end(), is_met) ||
               std::any_of(step.tables.begin(), step.tables.end(),
                           [&](Range table) { return table.meets(bytes); }) ||
               std::any_of(step.inputs.begin(), step.inputs.end(),
                           [&](auto& map) { return touches(map, bytes); });
    }

    bool writes(const Step& step, Range bytes) const {
        if (step.unit == Unit::Dma) return bytes_of(step.destination()).meets(bytes);
        return touches(*step.ofm, bytes) || (npu_.table_is_shared && bytes.meets({0, TABLE_BYTES}));
    }

    Int block_dependency(const Step& before, const Step& step) const {
        // This kernel's accumulators would take the banks of that one's table.
        if (npu_.table_is_shared && before.workload->looks_up && !step.workload->looks_up) return 0;
        Pairing pairing = pairing_of(npu_, program_, before, step);
        bool is_wrong = pairing.is_related && wrong_[pairing.is_broadcast][pairing.is_reshaped];
        return is_wrong ? 0 : min(pairing.safe, pairing.allowed);
    }
};

// Before a transfer that would find its queue full, wait for the oldest, as Vela's streams do.
//
// The transfer would stall as long, so this costs only the command. No transfer then leaves the
// queue unawaited, and the program is as safe with a queue of any greater depth.
inline void add_explicit_waits(const Npu& npu, Program& program) {
    Int most = npu.dmas_in_flight - 1, pending = 0;
    for (Step& step : program.steps) {
        pending = step.is_in_stream() ? min(pending, step.dma_wait.value_or(pending)) : 0;
        if (step.unit != Unit::Dma) continue;
        if (pending > most) step.dma_wait = most;
        pending = min(pending, most) + 1;
    }
}

inline void synchronise(const Npu& npu, Program& program, WrongStarts wrong) {
    Queues queues(npu, program, wrong);
    for (Step& step : program.steps) queues.issue(step);
    add_explicit_waits(npu, program);
}
