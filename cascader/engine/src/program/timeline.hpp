// When each step of a program runs.
//
// The command processor reads steps in order and hands each to the kernel pipeline or to the DMA
// engine. It stops at a wait, and while the unit that it needs has no free slot. Kernels and DMAs
// then run side by side. Where they need the same port each gets at least half of it, and no port
// ever carries more than its memory delivers. A CPU step has everything to itself.
#pragma once

#include "step_costs.hpp"

// One step's line of the timeline. The clock of `start` and `end` runs through CPU steps.
struct Moment {
    Int start = 0, end = 0;
    Int charged =
        0;  // NPU cycles, stalls included; 0 for a CPU step and for a DMA that is waited for
    Int bound = 0;
    array<Int, 2> port_cycles = {};  // for which it occupies each
    Counts counts;

    void take_ports(const Pace& pace) {
        port_cycles = {std::llrint(pace.sram_cycles), std::llrint(pace.external_cycles)};
    }
};

// Runs steps one by one. Times are cycles since the inference began.
class Clock {
public:
    vector<double> starts;
    vector<double> ends = {0};  // the first stands for the steps before the program
    vector<Bound> bounds;
    vector<pair<Int, Int>> drains;  // the last step before the NPU falls idle, and when it does

    Clock(const Device& device, Memory commands_home)
        : device_(device),
          commands_home_(commands_home),
          kernels_(device.npu.kernels_in_flight),
          dmas_(device.npu.dmas_in_flight) {}

    void kernel(const Step& step, const Pace& pace, Bound bound) {
        Ports fetched = issue(step);
        double previous_end = ends[kernels_.back()];
        issued_ = max(issued_, ends[kernels_.front()]);
        wake_.end = previous_end;  // a DMA may have held it up since
        double start = max(issued_, pace.earliest_start(wake_, step.block_dependency));
        double body_end = share_ports(start, start + pace.head + pace.body, pace);
        if (ends[dmas_.back()] > start)
            delay_dmas(start, body_end,
                       {pace.sram_cycles + fetched[0], pace.external_cycles + fetched[1]});
        double end = max(body_end + pace.tail, previous_end);
        enqueue(kernels_);
        record(start, end, start - previous_end > pace.body ? held_by_ : bound);
        held_by_ = Bound::Commands, wake_ = pace.wake(end, body_end), tail_ = pace.tail;
    }

    void dma(const Step& step, const Pace& pace) {
        issue(step);
        await_dma(dmas_.front());
        double start = issued_, first_byte = max(start + pace.head, ends[dmas_.back()]);
        double end = share_ports(first_byte - pace.head, first_byte + pace.body, pace);
        // What a port has left to carry once this transfer is over belongs to the running kernel.
        double backlog = max(free_[0], free_[1]);
        if (backlog > end && backlog > wake_.body_end && wake_.body_end > start) {
            wake_.body_end = backlog;
            ends[kernels_.back()] = max(ends[kernels_.back()], backlog + tail_);
        }
        dma_shares_ = pace.body
                          ? Ports{pace.sram_cycles / pace.body, pace.external_cycles / pace.body}
                          : Ports{};
        enqueue(dmas_);
        record(start, end, Bound::Dma);
    }

    void cpu(const Step& step) {
        Int start = drain();
        record(start, issued_ = start + step.cycles, Bound::Cpu);
    }

    // Waits until the NPU is idle.
    Int drain() {
        Int idle = std::llrint(max({issued_, ends[kernels_.back()], ends[dmas_.back()]}));
        if (!starts.empty()) drains.emplace_back(length(starts) - 1, idle);
        return idle;
    }

private:
    using Ports = array<double, 2>;
    const Device& device_;
    Memory commands_home_;
    vector<Int> kernels_, dmas_;  // indices in `ends`, the latest last
    double issued_ = 0;
    Bound held_by_ = Bound::Commands;
    Wake wake_;  // of the latest kernel
    double tail_ = 0;
    Ports free_ = {};        // when each port could finish all its work so far
    Ports dma_shares_ = {};  // of each port's time, that the latest DMA would use

    void enqueue(vector<Int>& queue) {
        queue.erase(queue.begin());
        queue.push_back(length(ends));
    }

    void record(double start, double end, Bound bound) {
        starts.push_back(start), ends.push_back(end), bounds.push_back(bound);
    }

    // Fetches a step's commands and obeys its waits. Gives the fetch's use of each port.
    Ports issue(const Step& step) {
        auto [fetch, cycles] = command_cost(device_, step.command_bytes, commands_home_);
        Ports used = {};
        used[fetch.port] = fetch.bus_cycles;
        free_[fetch.port] = max(free_[fetch.port], issued_) + fetch.bus_cycles;
        issued_ += cycles;
        if (auto wait = step.kernel_wait; wait && *wait < length(kernels_))
            issued_ = max(issued_, ends[kernels_.at(length(kernels_) - 1 - *wait)]);
        if (auto wait = step.dma_wait; wait && *wait < length(dmas_))
            await_dma(dmas_.at(length(dmas_) - 1 - *wait));
        return used;
    }

    void await_dma(Int index) {
        if (ends[index] > issued_) issued_ = ends[index], held_by_ = Bound::Dma;
    }

    // Books the ports from `start`, and gives `end`, later if they are crowded.
    double share_ports(double start, double end, const Pace& pace) {
        Ports used = {pace.sram_cycles, pace.external_cycles};
        for (int port : {SRAM_PORT, EXTERNAL_PORT}) {
            if (!used[port]) continue;
            free_[port] = max(free_[port], start) + used[port];
            end = max(end, min(free_[port], start + 2 * used[port]));
        }
        return end;
    }

    // Slows the DMAs in flight while a kernel runs that uses so much of each port.
    void delay_dmas(double start, double end, Ports used) {
        double duration = end - start, speed = 1;
        for (int port : {SRAM_PORT, EXTERNAL_PORT})
            if (used[port] && dma_shares_[port])
                speed = min(speed, max(0.5, 1 - used[port] / duration) / dma_shares_[port]);
        if (speed < 1)
            for (Int index : dmas_)
                ends[index] += min(duration, max(0.0, ends[index] - start) / speed) * (1 - speed);
        // What a port has left to carry once the kernel is over belongs to the DMAs.
        if (double backlog = max(free_[0], free_[1]); backlog > end)
            ends[dmas_.back()] = max(ends[dmas_.back()], backlog);
    }
};

// A cycle is charged to the first kernel that ends after it, or else to the last DMA.
inline vector<Moment> time_program(const Device& device, const Program& program,
                                   Memory commands_home, bool counts) {
    Clock clock(device, commands_home);
    vector<Moment> moments(program.steps.size());
    Job job{};
    for (Int position = 0; position < length(moments); ++position) {
        const Step& step = program.steps[position];
        Counts& own = moments[position].counts;
        if (step.unit == Unit::Kernel) {
            Cost cost = kernel_cost(device, program, step, job);
            clock.kernel(step, cost.pace, bound_of(cost));
            if (!counts) continue;
            own = kernel_counts(step), own.add_beats(cost.transfers),
            moments[position].take_ports(cost.pace);
        } else if (step.unit == Unit::Dma) {
            Transfers transfers = transfers_of(device, program, step);
            clock.dma(step, dma_pace(transfers));
            own.weight_bytes = own.write_bytes = step.source().length;
            own.add_beats(transfers), moments[position].take_ports(dma_pace(transfers));
        } else {
            clock.cpu(step);
        }
    }
    clock.drain();

    auto drain = clock.drains.begin();
    for (Int position = 0, accounted = 0; position < length(moments); ++position) {
        Moment& moment = moments[position];
        Unit unit = program.steps[position].unit;
        moment.start = std::llrint(clock.starts[position]),
        moment.end = std::llrint(clock.ends[position + 1]);
        moment.bound = static_cast<Int>(clock.bounds[position]);
        Int reached = unit == Unit::Dma ? 0 : moment.end;
        if (drain->first == position) reached = (drain++)->second;
        reached = max(reached, accounted);
        moment.charged = unit == Unit::Cpu ? 0 : reached - accounted;
        accounted = reached;
    }
    return moments;
}
