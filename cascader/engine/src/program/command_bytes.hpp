// The bytes of each step's commands. A register is written only when its value changes.
//
// The engine knows no family's registers. For each form of step it asks the back end once what that
// sets, and fills in only the addresses and sizes in which steps of one form differ.
#pragma once

#include "../wire.hpp"
#include "steps.hpp"

struct Register {
    Int command_bytes;
    bool is_action;  // it starts something, and so is always written
    bool is_resent;  // a chain leaves it undefined
    FIELDS(command_bytes, is_action, is_resent)
};

// A constant, added to one of the step's own numbers unless `variable` is negative.
struct Setting {
    Int target, variable, constant;
    FIELDS(target, variable, constant)
};

// One start of the kernel. A chain has several.
struct Start {
    static constexpr Int UNUSED = -1, OUTPUT = -2, FIRST_CHAINED = -3;
    array<Int, 3> ports;  // what is in the IFM, IFM2 and OFM: an input's number, or one of those
    vector<Setting> settings;  // whose variables are the output's height and width, and the padding
    FIELDS(ports, settings)
};

struct CommandSet {
    vector<Register> registers;
    array<array<Int, 11>, 3> map_registers;  // of each port: region, tiles and strides
    Int dependency_register, opening_bytes;
    FIELDS(registers, map_registers, dependency_register, opening_bytes)

    Memo<vector<Start>> kernels;
    Memo<vector<Setting>> spans;  // whose variables are each span's region, address and length
};

class CommandCounter {
public:
    CommandCounter(const Device& device, CommandSet& commands, Program& program)
        : device_(device),
          commands_(commands),
          program_(program),
          held_(commands.registers.size()) {}

    // A stream's first and last step bear its opening and its stop.
    void count() {
        auto& steps = program_.steps;
        for (Int position = 0; position < length(steps); ++position) {
            Step& step = steps[position];
            if (!step.is_in_stream()) {
                ++eras_[0], ++eras_[1], follows_link_ = false;
                continue;
            }
            bytes_ = WORD_BYTES * (step.dma_wait.has_value() + step.kernel_wait.has_value());
            if (!position || !steps[position - 1].is_in_stream()) bytes_ += commands_.opening_bytes;
            if (position + 1 == length(steps) || !steps[position + 1].is_in_stream())
                bytes_ += WORD_BYTES;
            step.unit == Unit::Kernel ? set_kernel(step) : set_transfer(step);
            step.command_bytes = bytes_;
        }
    }

private:
    struct Held {
        Int value = 0, era = -1;
    };
    const Device& device_;
    CommandSet& commands_;
    Program& program_;
    vector<Held> held_;
    array<Int, 2> eras_ = {};  // a register keeps its value through one; resent ones have their own
    bool follows_link_ = false;
    Int bytes_ = 0;
    Key key_;
    vector<Int> variables_;

    void set(Int target, Int value) {
        const Register& own = commands_.registers[target];
        Held now{value, eras_[own.is_resent]};
        if (own.is_action || now.value != held_[target].value || now.era != held_[target].era)
            bytes_ += own.command_bytes;
        held_[target] = now;
    }

    void set_all(const vector<Setting>& settings) {
        for (auto [target, variable, constant] : settings)
            set(target, constant + (variable < 0 ? 0 : variables_[variable]));
    }

    void begin(bool is_link) {
        eras_[1] += is_link || follows_link_;
        follows_link_ = is_link;
    }

    // Its region, and its address there. Each tensor that is held apart is a region of its own.
    pair<Int, Int> place_of(Int buffer) const {
        if (buffer == TABLE_BUFFER) return {0, 0};
        auto [memory, offset] = program_.buffers[buffer];
        if (memory == Memory::Io) return {-1 - buffer, 0};
        Memory arena = device_.has_dedicated_sram() ? Memory::Dram : Memory::Sram;
        return {memory == Memory::Flash ? 0 : memory == arena ? 1 : 2, offset};
    }

    void set_spans(std::string_view question, const Step& step) {
        const auto& settings =
            commands_.spans.at(key_, [&] { return ask<vector<Setting>>(question, step); });
        variables_.clear();
        for (auto* spans : {&step.weights, &step.scales})
            for (Span span : *spans) {
                auto [region, base] = place_of(span.buffer);
                variables_.insert(variables_.end(), {region, base + span.offset, span.length});
            }
        set_all(settings);
    }

    void set_transfer(const Step& step) {
        begin(false);
        bool is_lookup = length(step.weights) > 3;
        key_ = {-1, step.destination().buffer == TABLE_BUFFER, is_lookup ? step.part : -1};
        set_spans("transfer_settings", step);
    }

    void set_kernel(const Step& step) {
        describe_form(step);
        const auto& starts =
            commands_.kernels.at(key_, [&] { return ask<vector<Start>>("kernel_starts", step); });
        for (const Start& start : starts) {
            begin(starts.size() > 1);
            for (int port = 0; port < 3; ++port) set_port(port, start.ports[port], step);
            auto [top, left, bottom, right] = step.padding;
            variables_ = {step.computed().height, step.computed().width, top, left, bottom, right};
            set_all(start.settings);
            if (&start != &starts.front()) continue;
            set(commands_.dependency_register, step.block_dependency);
            key_ = {length(step.weights), length(step.scales)};
            if (!step.scales.empty()) set_spans("stream_settings", step);
        }
    }

    // All that a kernel's other settings depend on.
    void describe_form(const Step& step) {
        auto [top, left, bottom, right] = step.padding;
        Shape shape = step.computed(), block = step.block;
        Int slot = step.tables.empty() ? 0 : step.tables[0].start;
        key_ = {step.part,
                step.mode,
                slot,
                block.height,
                block.width,
                block.depth,
                shape.depth,
                shape.height == 1,
                top || left || bottom || right,
                Int(step.ofm->layout)};
        for (Int operand = 0; operand < length(step.inputs); ++operand) {
            Shape read = step.inputs[operand].shape;
            bool may_spread = operand || step.is_elementwise(operand);
            Int spread =
                may_spread * ((read.height != shape.height) + 2 * (read.width != shape.width));
            key_.insert(key_.end(), {Int(step.inputs[operand].layout), read.depth, spread});
            if (step.workload->resampling)
                key_.insert(key_.end(), {read.height, read.width, top, left});
        }
    }

    void set_port(int port, Int content, const Step& step) {
        const auto& targets = commands_.map_registers[port];
        if (content == Start::UNUSED) return;
        if (content <= Start::FIRST_CHAINED) return set(targets[0], Start::FIRST_CHAINED - content);
        const FeatureMap& map = content == Start::OUTPUT ? *step.ofm : step.inputs[content];
        auto [region, base] = place_of(map.buffer);
        // A plan has no tile beside another, and the addresses of unused tiles stay 0.
        auto [height, _, width, offsets] = map.tiles;
        Int below = map.shape.height > height ? base + offsets[2] : 0;
        array<Int, 11> values = {region, height, height,       width,        base + offsets[0], 0,
                                 below,  0,      map.stride_y, map.stride_x, map.stride_c};
        for (int n = 0; n < 11; ++n) set(targets[n], values[n]);
    }
};
