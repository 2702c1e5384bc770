// The cycles of a stage's steps before they have addresses. Users never see these.
//
// A step costs what it will in the timeline, and follows the one before it by the timeline's own
// rule (pace.hpp). What that rule needs and only addresses decide is foreseen here: the block
// dependency, and the bytes of commands.
#pragma once

#include <cmath>

#include "../schedule/pieces.hpp"

// What a stage's steps take together.
struct Effort {
    double cycles = 0;
    double bus_cycles = 0;  // of those, for which they keep the constants' memory busy
    double sram_cycles = 0;
    double first_cycles = 0;    // of one step
    double restart_cycles = 0;  // that a step loses when it cannot run into the one before
    Int steps = 0;
};

// The stage whose result a step reads at once.
struct Producer {
    Shape shape;
    const Block* block;
    Int steps;  // that are followed so
};

// What a stage's steps come after, if not after each other.
struct Forerunners {
    optional<Producer> producer;
    const Pace* later_stage = nullptr;  // which ends the round before, and has no result for it
    Int later_steps = 0;
};

// One transfer of weights to SRAM.
struct Copy {
    Int size;
    double cycles;
    FIELDS(size, cycles)
};

inline Copy copy_of(const Device& device, Int size) {
    return {size, load_pace(device, size).cycles()};
}

inline Int count_of(const StepCounts& steps) {
    Int count = 0;
    for (auto& each : steps) count += each.second;
    return count;
}

// As `safe_dependency` will find it, judged by the first two loads of a step.
inline Int likely_dependency(const Npu& npu, const Workload& workload, const Producer& producer,
                             Shape shape, const Block& block) {
    if (workload.resampling) return 0;
    const Window& window = workload.window;
    Shape made = producer.block->shape;
    Int down = ceil_div(producer.shape.height, made.height),
        across = ceil_div(producer.shape.width, made.width);
    Int deep = ceil_div(producer.shape.depth, made.depth), slab = block.mode->input_depth;
    Int rows = block.shape.height * window.stride_y + ((window.span_y() - window.stride_y) >> 1);
    Int step = block.shape.width * window.stride_x,
        margin = (window.span_x() - window.stride_x) >> 1;
    Int channels = slab ? slab : block.shape.depth;
    // The producer's blocks after the last that holds any of these.
    auto unread = [&](Int height, Int width, Int depth) {
        Int y = min(ceil_div(height, made.height), down),
            x = min(ceil_div(width, made.width), across);
        return ((down - y) * across + across - x) * deep +
               max<Int>(deep - ceil_div(depth, made.depth), 0);
    };
    Int first = unread(rows, step + margin, channels), second = first;
    if (!first) return 0;
    if (channels < producer.shape.depth)
        second = unread(rows, step + margin, 2 * channels);
    else if (!slab || block.shape.depth >= shape.depth || !npu.reloads_input)
        second =
            unread(rows * (1 + (block.shape.width >= shape.width)), 2 * step + margin, channels);
    return min({first, second + 1, npu.max_block_dependency});
}

// `is_alone` says that no other stage's steps come between these.
inline Effort effort_of(BlockChoices& choices, const StepCounts& steps, const Forerunners& before,
                        bool is_alone) {
    constexpr double REPEAT_SHARE = 0.5;  // of its commands, that a step needs after one of its own
    const Device& device = *choices.device;
    const Workload& workload = *choices.job.workload;
    const Block& main = choices.best(steps[0].first);
    Effort effort{.steps = count_of(steps)};
    const auto& producer = before.producer;
    double count = effort.steps, waiting = producer ? min(producer->steps / count, 1.0) : 0;
    double resuming = max(min(before.later_steps / count, 1.0) - waiting, 0.0);
    double share = is_alone ? (1 + (count - 1) * REPEAT_SHARE) / count : 1;
    auto [fetch, issue_cycles] =
        command_cost(device, Int(workload.typical_command_bytes() * share));
    for (auto& [shape, n] : steps) {
        const Block& block = &shape == &steps[0].first ? main : choices.beside(shape, main);
        const Pace& pace = block.pace;
        Int most = device.npu.max_block_dependency;
        double gain = head_start(pace, pace, most) * (1 - waiting - resuming);
        if (resuming) gain += head_start(*before.later_stage, pace, most) * resuming;
        if (producer)
            gain += head_start(producer->block->pace, pace,
                               likely_dependency(device.npu, workload, *producer, shape, block)) *
                    waiting;
        // The commands of later steps are fetched beside this one, at least in part.
        double streaming = pace.external_cycles + fetch.bus_cycles * fetch.port / 2;
        effort.cycles += n * max({pace.cycles() - gain, issue_cycles, streaming});
        effort.bus_cycles +=
            n * ((fetch.port ? pace.external_cycles : pace.sram_cycles) + fetch.bus_cycles);
        effort.sram_cycles += n * pace.sram_cycles, effort.restart_cycles += n * gain;
    }
    effort.first_cycles = effort.cycles / count, effort.restart_cycles /= count;
    return effort;
}

// Where a table shares its banks with the accumulators, other steps drive it out.
inline Effort with_table(const Device& device, const Stage& stage, Effort effort, bool is_alone) {
    if (!stage.table) return effort;
    double load = load_pace(device, stage.table->size, nullopt).cycles();
    Int loads = device.npu.table_is_shared && !is_alone ? effort.steps : 1;
    effort.bus_cycles += loads * load;
    if (device.npu.table_is_shared) effort.cycles += loads * (load + effort.restart_cycles);
    return effort;
}

// Of a stage's constant, or of `depth` channels of its weights, judged from a sample.
inline Int slice_bytes(const Problem& problem, Int index, Int depth) {
    const Stage& stage = problem.stage(index);
    if (const Access* constant = problem.constant_of(index)) return problem.storage(*constant).size;
    if (!stage.has_filter()) return 0;
    Int cores = problem.device.npu.cores,
        channels = ceil_div(depth ? min(depth, stage.shape().depth) : stage.shape().depth, cores);
    Int weights = std::llrint(channels * stage.weight_bytes_per_channel);
    return cores * (round_up(weights, ALIGNMENT) + round_up(channels * SCALE_BYTES, ALIGNMENT));
}
