// An operation as the engine sees it. `cascader.device.workload` asks the family's datapath for it.
#pragma once

#include <cstring>
#include <memory>

#include "transfers.hpp"

constexpr Int SUBKERNEL = 8;     // a window runs in pieces of at most this height and width
constexpr Int SCALE_BYTES = 10;  // per output channel: a bias, a multiplier and a shift

enum class Kind { Conv, Depthwise, Matmul, ReduceSum, Elementwise, Pool };
inline auto names_of(Kind) {
    return array{"conv", "depthwise", "matmul", "reduce_sum", "elementwise", "pool"};
}

enum class Upscale { None, Nearest, Zeros };
inline auto names_of(Upscale) { return array{"none", "nearest", "zeros"}; }

enum class Sampling { Bilinear, Nearest, Replicate };
inline auto names_of(Sampling) { return array{"bilinear", "nearest", "replicate"}; }

struct Ratio {
    Int outputs, inputs;
    FIELDS(outputs, inputs)
};

struct Resampling {
    Sampling sampling;
    Ratio rows, columns;
    FIELDS(sampling, rows, columns)
};

struct Window {
    Int height = 1, width = 1, stride_y = 1, stride_x = 1, dilation_y = 1, dilation_x = 1;
    FIELDS(height, width, stride_y, stride_x, dilation_y, dilation_x)

    Int span_y() const { return (height - 1) * dilation_y + 1; }
    Int span_x() const { return (width - 1) * dilation_x + 1; }
};

// What one output channel costs.
struct ChannelWork {
    double mac_cycles;     // for each micro-block of height and width
    double decode_cycles;  // for each block of height and width
    double output_cycles;  // for each element
    Shape micro;
    Int channel_granule;
    bool lays_rows_flat;
    FIELDS(mac_cycles, decode_cycles, output_cycles, micro, channel_granule, lays_rows_flat)
};

// One way through the MAC array: a format of weights, and a micro-block.
struct Mode {
    Int format;  // 0 is the standard one
    bool sparse, fast_weights;
    double weight_bytes_per_channel;
    ChannelWork work;
    Int input_depth;  // channels loaded at a time; 0 when they are the block's own
    Int slab_depth;   // the most that those can be
    Int kept_pixels;  // of a block's input that stay inside for the next block of channels
    Int depth_granule, most_depth;
    Int resize_width;    // of a resize's blocks, which have one row of one brick
    std::string widest;  // 32 bits for each height and depth in micro-blocks: a legal width, or 0
    FIELDS(format, sparse, fast_weights, weight_bytes_per_channel, work, input_depth, slab_depth,
           kept_pixels, depth_granule, most_depth, resize_width, widest)

    Int widest_block(const Npu& npu, Int height, Int depth) const {
        Int depths = npu.max_block.depth / work.micro.depth, column = depth / work.micro.depth - 1;
        Int at = 4 * ((height / work.micro.height - 1) * depths + column);
        std::int32_t width = 0;
        if (at >= 0 && column < depths && at < length(widest)) std::memcpy(&width, &widest[at], 4);
        return width;
    }
};

class BlockChoices;

struct Workload {
    std::string name;
    Kind kind;
    Window window;
    Upscale upscale;
    optional<Resampling> resampling;
    array<Int, 3> stored_axes;
    optional<Int> reversed_axis;
    Int ifm_depth;
    vector<Int> input_bytes;  // of an element of each, with the chain's
    Int output_bytes;
    bool has_ifm2, looks_up;
    Int links;
    Int pixels;  // of the whole output, which one copy of the weights to SRAM serves
    vector<Mode> modes;
    FIELDS(name, kind, window, upscale, resampling, stored_axes, reversed_axis, ifm_depth,
           input_bytes, output_bytes, has_ifm2, looks_up, links, pixels, modes)

    mutable vector<std::shared_ptr<BlockChoices>> choices;  // for each device and job so far

    bool is_weighted() const { return kind == Kind::Conv || kind == Kind::Depthwise; }
    bool reads_all_channels() const {
        return kind == Kind::Conv || kind == Kind::ReduceSum || kind == Kind::Matmul;
    }
    bool rearranges() const { return stored_axes != array<Int, 3>{0, 1, 2} || reversed_axis; }

    Int typical_command_bytes() const {
        constexpr Int CHAINED = 160;  // for each operation of a chain, whose inputs are stated anew
        return links ? CHAINED * (1 + links) : TYPICAL_COMMAND_BYTES;
    }

    // Of those with this format, the one whose micro-block covers `shape` with the fewest elements.
    const Mode& least_wasteful(Shape shape, Int format = 0) const {
        if (modes.size() == 1) return modes[0];
        const Mode* best = nullptr;
        Int least = NEVER;
        for (const Mode& mode : modes) {
            auto [height, width, depth] = mode.work.micro;
            Shape covered{round_up(shape.height, height), round_up(shape.width, width),
                          round_up(shape.depth, depth)};
            if (mode.format == format && covered.elements() < least)
                best = &mode, least = covered.elements();
        }
        if (!best) throw Refusal("No micro-block can do a " + name + ".");
        return *best;
    }

    // Of the first input, unless it is resampled.
    Reaches reaches(Padding padding, Shape read, Shape written) const {
        if (kind == Kind::Elementwise) return elementwise_reaches(read, written);
        Int factor = upscale == Upscale::None ? 1 : 2;
        return {
            {read.height, window.stride_y, window.span_y(), padding.top, factor},
            {read.width, window.stride_x, window.span_x(), padding.left, factor},
            reads_all_channels() ? Reach{read.depth, 0, read.depth} : Reach{read.depth},
        };
    }

    static Reaches elementwise_reaches(Shape read, Shape written) {
        auto along = [&](Int axis) { return Reach{read[axis], read[axis] >= written[axis]}; };
        return {along(0), along(1), along(2)};
    }
};

// What decides the cost of a step, apart from the size of its output and its block.
struct Job {
    const Workload* workload;
    vector<Operand> inputs;
    Operand ofm;
    optional<Memory> weight_memory;
    FIELDS(workload, inputs, ofm, weight_memory)
    bool operator==(const Job&) const = default;
};
