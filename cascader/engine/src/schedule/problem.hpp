// A graph as scheduling sees it. `cascader.schedule.problem` builds it, and explains the fields.
#pragma once

#include "../device/blocks.hpp"
#include "../program/command_bytes.hpp"
#include "../program/synchronise.hpp"
#include "cascade.hpp"

struct Access {
    Int storage;
    Shape shape;
    Int offset;
    array<Int, 3> strides;
    optional<Shape> origin;
    bool is_box;
    Int split, element_bytes;
    bool is_whole;
    Int pixel_bytes;  // from one to the next, in NHWC
    array<bool, 3> broadcast;
    array<bool, 2> may_wrap;  // by layout: whether one step may take it from both sides of a seam
    FIELDS(storage, shape, offset, strides, origin, is_box, split, element_bytes, is_whole,
           pixel_bytes, broadcast, may_wrap)

    bool wraps_in(Layout layout) const { return may_wrap[static_cast<int>(layout)]; }
};

// Equal contents have equal numbers.
struct Constant {
    Int contents;
    optional<Int> tensor;
    Int size;
    FIELDS(contents, tensor, size)
};

// Some output channels of a filter, encoded.
struct WeightSlice {
    Range channels;
    Constant home;
    Int weights_key;  // equal for equal weights, whatever their order and their scales
    vector<array<Int, 2>> weights, scales;  // offsets and lengths
    FIELDS(channels, home, weights_key, weights, scales)
};

struct Stage {
    Int part;
    std::shared_ptr<Workload> workload;  // none off the NPU
    vector<Access> reads, writes;
    vector<Reaches> reaches, windows;
    Padding padding;
    bool divisible, in_order, counts_as_npu;
    Int quantum, cycles;
    double weight_bytes_per_channel;  // judged from a sample; 0 without a filter
    optional<Constant> table;
    optional<Step> lookup;  // the transfer that stands for it
    FIELDS(part, workload, reads, writes, reaches, windows, padding, divisible, in_order,
           counts_as_npu, quantum, cycles, weight_bytes_per_channel, table, lookup)

    mutable Memo<vector<WeightSlice>> slicings;
    mutable Memo<Int> own_cycles;

    const Access& write() const { return writes.at(0); }
    Shape shape() const { return write().shape; }
    bool has_filter() const { return workload && workload->is_weighted(); }
    bool is(Kind kind) const { return workload && workload->kind == kind; }

    bool can_cut(Reach Reaches::* axis, Int outputs) const {
        return divisible && std::all_of(windows.begin(), windows.end(),
                                        [&](auto& each) { return (each.*axis).can_cut(outputs); });
    }
    // Its windows reach further beyond one end of its input than beyond the other.
    bool is_lopsided() const {
        return std::any_of(reaches.begin(), reaches.end(), [&](auto& each) {
            return each.rows.mirrored(shape().height).padding != each.rows.padding;
        });
    }
};

// What all the arrangements of one graph share.
struct Graph {
    std::shared_ptr<Device> device;
    CommandSet commands;
    WrongStarts wrong_starts;
    vector<Stage> stages;
    FIELDS(device, commands, wrong_starts, stages)
};

// In this layout, a ring's seam may lie before row `origin` and every `pitch` rows from there.
struct Seam {
    Layout layout;
    Int pitch = 1, origin = 0;
};

struct Storage {
    Constant tensor;
    Int element_bytes;
    bool is_variable;
    Shape shape;
    Memory memory;
    Layout layout;
    Int first, last;
    bool movable, is_private, stripable, boxed, brickable;
    FIELDS(tensor, element_bytes, is_variable, shape, memory, layout, first, last, movable,
           is_private, stripable, boxed, brickable)

    struct Reading {
        Int stage, operand;
    };
    vector<Int> writers;
    vector<Reading> readings;  // the latest first
    Int size, row_bytes;
    optional<Seam> seam;  // of a ring that keeps the rows which stripes share, if it can have any

    Int pitch_bytes(Shape box, Layout held) const {
        return box.width * (held == Layout::Bricks ? round_up(box.depth, BRICK) : box.depth) *
               element_bytes;
    }
    Int bytes_of(Shape box, Layout held) const {
        return round_up(box.height * pitch_bytes(box, held), ALIGNMENT);
    }
    Int sram_bytes() const { return memory == Memory::Sram ? size : 0; }
    Int last_writer() const { return writers.empty() ? -1 : writers.back(); }
};

class Problem {
public:
    const std::shared_ptr<Graph> graph;
    const Device& device;
    vector<Storage> storages;
    const Int effort;

    vector<Int> cut_bytes;  // of whole tensors in SRAM just before each stage, and after the last

    Problem(std::shared_ptr<Graph> its_graph, const vector<Int>& order,
            vector<Storage> its_storages, Int its_effort)
        : graph(std::move(its_graph)),
          device(*graph->device),
          storages(std::move(its_storages)),
          effort(its_effort) {
        for (Int number : order) stages_.push_back(&graph->stages.at(number));
        for (Int index = 0; index < count(); ++index)
            for (const Access& write : stage(index).writes)
                storages.at(write.storage).writers.push_back(index);
        for (Int index = count(); index--;)
            for (Int operand = 0; operand < length(stage(index).reads); ++operand)
                storages.at(stage(index).reads[operand].storage)
                    .readings.push_back({index, operand});
        for (Storage& each : storages) {
            each.size = each.bytes_of(each.shape, each.layout),
            each.row_bytes = each.pitch_bytes(each.shape, each.layout);
            each.seam = seam_in(each, each.layout);
            if (!each.seam && each.brickable) each.seam = seam_in(each, Layout::Bricks);
        }
        cut_bytes = bytes_across([](const Storage& each) { return each.memory == Memory::Sram; });
    }

    Int count() const { return length(stages_); }
    const Stage& stage(Int index) const { return *stages_[index]; }
    const Storage& storage(const Access& access) const { return storages[access.storage]; }
    const Storage& written(Int index) const { return storage(stage(index).write()); }

    // Each stage then counts for much, and a wider search for little.
    bool is_small() const { return count() <= 8 * effort; }

    // An operand in flash that may be copied to SRAM first, as weights may.
    const Access* constant_of(Int index) const {
        if (!stage(index).workload || stage(index).has_filter()) return nullptr;
        for (const Access& read : stage(index).reads)
            if (storage(read).memory == Memory::Flash) return &read;
        return nullptr;
    }

    template <class Counts>
    vector<Int> bytes_across(Counts counts) const {
        vector<Int> sizes(count() + 3);
        for (const Storage& each : storages)
            if (counts(each))
                sizes.at(each.first + 1) += each.size, sizes.at(each.last + 1) -= each.size;
        std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
        sizes.resize(count() + 1);
        return sizes;
    }

private:
    vector<const Stage*> stages_;

    // Each access that cannot span a seam demands a pitch and an origin of it, or suits none.
    optional<Seam> seam_in(const Storage& own, Layout layout) const {
        optional<Seam> demanded;
        auto agrees = [&](Int pitch, Int origin) {
            demanded = demanded.value_or(Seam{layout, pitch, origin});
            return demanded->pitch == pitch && demanded->origin == origin;
        };
        for (Int index : own.writers)
            if (stage(index).quantum > 1 && !stage(index).write().wraps_in(layout) &&
                !agrees(stage(index).quantum, 0))
                return nullopt;
        for (auto [index, operand] : own.readings) {
            const Access& read = stage(index).reads[operand];
            if (read.wraps_in(layout)) continue;
            auto [_, stride, span, padding, upscale] = stage(index).windows[operand].rows;
            Int top = read.origin ? read.origin->height : 0;
            if (span > 1 &&
                (span > stride || upscale > 1 || !agrees(stride, modulo(top - padding, stride))))
                return nullopt;
        }
        return demanded.value_or(Seam{layout});
    }
};
