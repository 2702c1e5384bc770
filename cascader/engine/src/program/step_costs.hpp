// What one step costs and moves, from its own fields alone.
#pragma once

#include <cmath>

#include "../device/pipeline.hpp"
#include "steps.hpp"

// What limits a step's speed, in the order of `cascader.program.step_costs.Bound`.
enum class Bound { Macs, Decoder, Output, Sram, External, Overhead, Commands, Dma, Cpu };

inline Cost kernel_cost(const Device& device, const Program& program, const Step& step, Job& job) {
    Shape shape = step.computed();
    auto operand = [&](const FeatureMap& map) {
        return Operand{program.memory_of(map.buffer), map.layout, map.stride_x};
    };
    job.workload = step.workload, job.ofm = operand(*step.ofm), job.weight_memory = nullopt;
    job.inputs.clear();
    for (const FeatureMap& input : step.inputs) {
        Operand& own = job.inputs.emplace_back(operand(input));
        for (int axis = 0; axis < 3; ++axis)
            own.broadcast[axis] = input.shape[axis] == 1 && shape[axis] > 1;
    }
    double weight_bytes = 0;
    for (Span span : step.weights)
        job.weight_memory = program.memory_of(span.buffer), weight_bytes += span.length;
    if (shape.elements() <= 0 || step.block.elements() <= 0)
        throw Refusal("A step or its block is empty.");
    return Pipeline(device, job, step.its_mode(), shape, step.block, step.padding)
        .cost(weight_bytes / shape.depth);
}

inline Transfers transfers_of(const Device& device, const Program& program, const Step& dma) {
    Int target = dma.destination().buffer;
    auto destination = target == TABLE_BUFFER ? nullopt : optional(program.memory_of(target));
    return dma_transfers(device, program.memory_of(dma.source().buffer), destination,
                         dma.source().length);
}

inline Bound bound_of(const Cost& cost) {
    constexpr double NOTICEABLE =
        1.25;  // from this slowing of the MAC array, the decoder is to blame
    if (cost.pace.head + cost.pace.tail > cost.pace.body) return Bound::Overhead;
    Bound bound = cost.array > NOTICEABLE * cost.mac ? Bound::Decoder : Bound::Macs;
    double most = cost.array;
    auto weigh = [&](double cycles, Bound its) {
        if (cycles > most) most = cycles, bound = its;
    };
    weigh(cost.output, Bound::Output);
    weigh(cost.pace.sram_cycles, Bound::Sram);
    weigh(cost.pace.external_cycles, Bound::External);
    for (const Transfer& each : cost.transfers)
        weigh(each.cycles, each.port == SRAM_PORT ? Bound::Sram : Bound::External);
    return bound;
}

// The work of one step. Bytes are those of elements; beats are what the ports really carry.
struct Counts {
    Int macs = 0, ifm_bytes = 0, ifm2_bytes = 0, weight_bytes = 0, write_bytes = 0;
    array<Int, 4> beats = {};  // by port, and then reads and writes

    void add_beats(const Transfers& transfers) {
        array<double, 4> sums = {};
        for (const Transfer& each : transfers) sums[2 * each.port + each.is_write] += each.beats;
        for (int n = 0; n < 4; ++n) beats[n] = std::llrint(sums[n]);
    }
};

// Stored rows (or columns) under each block's windows, summed over the blocks of one axis.
inline Int lines_read(Reach reach, Int extent, Int block) {
    Int lines = 0;
    for (Int start = 0; start < extent; start += block)
        lines += max<Int>(reach.needed({start, min(start + block, extent)}).size(), 0);
    return lines;
}

// A block of a resize reads little, even where no stripe could.
inline Reach resized_reach(Sampling sampling, Ratio ratio, Int extent, Int before) {
    Int span = 1 + ratio.outputs * (sampling == Sampling::Bilinear);
    return {extent, ratio.inputs, span,
            before - ratio.outputs / 2 * (sampling == Sampling::Nearest), ratio.outputs};
}

inline Counts kernel_counts(const Step& step) {
    const Workload& workload = *step.workload;
    Shape source = step.inputs.at(0).shape, shape = step.computed(), block = step.block;
    Shape blocks{ceil_div(shape.height, block.height), ceil_div(shape.width, block.width),
                 ceil_div(shape.depth, block.depth)};
    Int planes = blocks.height * blocks.width, size = workload.input_bytes[0];
    Reaches reaches = workload.reaches(step.padding, source, shape);
    if (auto& resize = workload.resampling) {
        reaches.rows =
            resized_reach(resize->sampling, resize->rows, source.height, step.padding.top);
        reaches.columns =
            resized_reach(resize->sampling, resize->columns, source.width, step.padding.left);
    }
    bool sums = workload.reads_all_channels(), is_product = workload.kind == Kind::Matmul;
    Counts counts;
    if (workload.is_weighted() || is_product)
        counts.macs = shape.elements() * workload.window.height * workload.window.width *
                      (sums ? source.depth : 1);
    counts.ifm_bytes = lines_read(reaches.rows, shape.height, block.height) *
                       lines_read(reaches.columns, shape.width, block.width) * source.depth *
                       (sums ? blocks.depth : 1) * size;
    counts.ifm2_bytes = is_product * shape.depth * source.depth * size * planes;
    for (Int operand = 1 + (is_product && workload.has_ifm2); operand < length(step.inputs);
         ++operand) {
        // Each block reads anew what is broadcast.
        auto along = [&](Int axis) {
            return (step.inputs[operand].shape[axis] == 1 ? blocks : shape)[axis];
        };
        counts.ifm2_bytes += workload.input_bytes.at(operand) * along(0) * along(1) * along(2);
    }
    for (Span span : step.weights) counts.weight_bytes += span.length * planes;
    for (Span span : step.scales) counts.weight_bytes += span.length * planes;
    counts.write_bytes = shape.elements() * workload.output_bytes;
    return counts;
}
