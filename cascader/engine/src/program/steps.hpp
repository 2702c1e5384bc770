// The program: what the engine needs of `cascader.program.steps`.
#pragma once

#include "../device/workload.hpp"

constexpr Int TABLE_BUFFER = -1;  // stands for the lookup table memory inside the NPU
constexpr Int TABLE_BYTES = 2048, TABLE_SLOT_BYTES = 256;
constexpr Int WORD_BYTES = 4;

// Where a buffer starts.
struct Address {
    Memory memory;
    Int offset;
    FIELDS(memory, offset)
};

struct Span {
    Int buffer = 0, offset = 0, length = 0;
    FIELDS(buffer, offset, length)
    bool operator==(const Span&) const = default;
};

struct Tiles {
    Int height0, height1, width0;
    array<Int, 4> offsets;
    FIELDS(height0, height1, width0, offsets)
};

struct FeatureMap {
    Int buffer;
    Shape shape;
    Layout layout;
    Tiles tiles;
    Int stride_y, stride_x, stride_c;
    FIELDS(buffer, shape, layout, tiles, stride_y, stride_x, stride_c)
    static constexpr bool is_mapping = true;
};

enum class Unit { Kernel, Dma, Cpu, OwnNpu };  // the last is for a user's Part that says so
inline auto names_of(Unit) { return array{"kernel", "dma", "cpu", "own"}; }

struct Step {
    Unit unit = Unit::Kernel;
    Int part = 0;
    const Workload* workload = nullptr;
    Int mode = 0;               // its number in the workload; if negative, the least wasteful
    vector<FeatureMap> inputs;  // with its chain's
    optional<FeatureMap> ofm;   // as stored
    Shape block, origin;
    Padding padding;       // of a resize: its phase, negated
    vector<Span> weights;  // of a DMA: its source, its destination, and then all that it reads
    vector<Span> scales;
    vector<Range> tables;  // the table memory that it reads
    Int block_dependency = 0;
    optional<Int> dma_wait, kernel_wait;
    Int command_bytes = 0;
    Int cycles = 0;  // off the NPU's own units
    FIELDS(unit, part, workload, mode, inputs, ofm, block, origin, padding, weights, scales, tables,
           block_dependency, dma_wait, kernel_wait, command_bytes, cycles)

    static Step copying(Span source, Span destination, Int part) {
        Step step;
        step.unit = Unit::Dma, step.part = part, step.weights = {source, destination, source};
        return step;
    }
    Span source() const { return weights.at(0); }
    Span destination() const { return weights.at(1); }

    bool is_in_stream() const { return unit == Unit::Kernel || unit == Unit::Dma; }
    bool is_elementwise(Int operand) const {
        return workload->kind == Kind::Elementwise || operand > workload->has_ifm2;
    }
    const Mode& its_mode() const {
        return mode < 0 ? workload->least_wasteful(computed()) : workload->modes[mode];
    }

    // The shape of the output before it is transposed.
    Shape computed() const {
        array<Int, 3> sizes;
        for (int axis = 0; axis < 3; ++axis) sizes[workload->stored_axes[axis]] = ofm->shape[axis];
        return {sizes[0], sizes[1], sizes[2]};
    }
};

struct Program {
    vector<Address> buffers;
    vector<Step> steps;
    FIELDS(buffers, steps)

    Memory memory_of(Int buffer) const {
        if (buffer == TABLE_BUFFER) throw Refusal("A step reads the table memory as a buffer.");
        return buffers.at(buffer).memory;
    }

    // Memories are laid far apart, so that one number is an address.
    Int base_of(Int buffer) const {
        if (buffer == TABLE_BUFFER) return 0;
        auto [memory, offset] = buffers.at(buffer);
        return (static_cast<Int>(memory) + 1) * (Int{1} << 44) + offset;
    }
};
