// Turns a floorplan into a program: buffers, kernels, and the loads between them.
#pragma once

#include "../program/timeline.hpp"
#include "boxes.hpp"
#include "constants.hpp"
#include "floorplan.hpp"
#include "prefetch.hpp"

inline Holding holding_of(const Ring* ring) {
    return !ring ? Holding::Whole : ring->refilled ? Holding::Recompute : Holding::Rolling;
}

struct Lowered {
    vector<Buffer> buffers;
    Program program;
    Int encoded_weight_bytes;
};

class Lowering {
public:
    // Constants at the offsets in `resident` are read where they are, never loaded.
    Lowering(const Floorplan& floorplan, vector<Int> resident)
        : floorplan_(floorplan),
          problem_(floorplan.problem),
          device_(problem_.device),
          resident_(std::move(resident)),
          flash_(buffers_) {
        std::sort(resident_.begin(), resident_.end());
        for (const Booking& each : floorplan.bookings)
            for (Int stage : each.stages) bookings_[{stage, each.last}] = &each;
    }

    // SRAM up to `budget_bytes` that the floorplan leaves free is used to fetch weights ahead.
    Lowered run(Int budget_bytes) {
        Lowered lowered = placed(budget_bytes);
        synchronise(device_.npu, lowered.program, problem_.graph->wrong_starts);
        CommandCounter(device_, problem_.graph->commands, lowered.program).count();
        return lowered;
    }

    // The same without waits, dependencies and the bytes of commands.
    Lowered placed(Int budget_bytes) {
        for (Int number = 0; number < length(problem_.storages); ++number) add_buffer(number);
        vector<Int> starts = {0};
        for (const Slot& slot : floorplan_.slots) {
            slot.run ? add_cascade(slot) : add_whole(problem_.stage(slot.cascade.first));
            starts.push_back(length(steps_));
        }
        vector<Tenant> maps;
        for (const auto& plot : floorplan_.plots)
            if (plot && plot->memory == Memory::Sram && !loads_.empty())
                maps.push_back({plot->offset, plot->offset + plot->size, starts[plot->first],
                                starts[plot->last + 1] - 1});
        loads_ = LoadScheduler(loads_, leeways_, std::move(maps),
                               max(budget_bytes, floorplan_.sram_bytes))
                     .run();
        Program program = with_loads();
        return {std::move(buffers_), std::move(program), flash_.encoded_weight_bytes};
    }

private:
    // Where steps find one slice of weights, or a constant operand.
    struct Source {
        vector<Span> weights, scales;
        optional<Int> load;
    };
    struct Turn {
        Int time, stage;
        Piece piece;
    };
    // The cycles of a stage off the NPU are shared out among its stripes by their elements.
    struct Progress {
        Int elements = 0, done = 0;
    };
    const Floorplan& floorplan_;
    const Problem& problem_;
    const Device& device_;
    vector<Int> resident_;
    vector<Buffer> buffers_;
    Flash flash_;
    TableMemory tables_;
    vector<Step> steps_;
    vector<Leeway> leeways_;
    vector<Load> loads_;
    vector<Int> passes_;  // the position at which each starts
    std::map<pair<Int, Int>, const Booking*> bookings_;
    Range positions_;       // of the current cascade
    Int stream_start_ = 0;  // no load is carried across a CPU operator

    bool is_resident(Span home) const {
        return std::binary_search(resident_.begin(), resident_.end(), buffers_[home.buffer].offset);
    }

    void add_buffer(Int number) {
        const Storage& storage = problem_.storages[number];
        Plot plot = floorplan_.plots[number]
                        ? *floorplan_.plots[number]
                        : Plot{Memory::Flash, flash_.offset_of(storage.tensor), storage.size, 0, 0};
        const Ring* ring = plot.ring;
        buffers_.push_back({storage.tensor.tensor, plot.memory, plot.offset, plot.size,
                            holding_of(ring), ring ? ring->layout : storage.layout,
                            ring ? ring->shape : storage.shape});
    }

    // To the schedule, a lookup is like an operator on the CPU.
    void add_whole(const Stage& stage) {
        passes_.push_back(length(steps_));
        add_off_npu(stage, {}, stage.cycles);
        if (stage.lookup) steps_.back() = *stage.lookup;
    }

    void add_off_npu(const Stage& stage, Step step, Int cycles) {
        step.unit = stage.counts_as_npu ? Unit::OwnNpu : Unit::Cpu, step.part = stage.part,
        step.cycles = cycles;
        tables_.lose(length(steps_));
        steps_.push_back(std::move(step)), leeways_.push_back({0, false});
        stream_start_ = length(steps_);
    }

    void add_cascade(const Slot& slot) {
        const Interleaving& weave = slot.run->weave;
        vector<Turn> turns;
        for (Int index = weave.first; index <= weave.last; ++index)
            for_each_piece(weave, index, [&](Piece piece) {
                turns.push_back({weave.lane(index).time[piece.stripe], index, piece});
            });
        sort_by(turns,
                [](const Turn& each) { return each.time; });  // at equal times, producers first
        vector<Range> slices;
        Int channels = problem_.stage(weave.last).shape().depth,
            bands = length(weave.lane(weave.last).columns);
        cut_into(slices, channels, weave.tiling.depth ? weave.tiling.depth : channels);
        positions_ = {length(steps_), length(steps_) + bands * length(slices) * length(turns)};

        vector<optional<Source>> sources(weave.last + 1 - weave.first);
        vector<Progress> progress = progress_of(weave);
        for (Int slice = 0; slice < length(slices); ++slice) {
            passes_.push_back(length(steps_));
            for (Int band = 0; band < bands; ++band)
                for (auto [_, index, piece] : turns) {
                    Step step = Pass(weave, band, slices[slice]).step(index, piece);
                    auto& source = sources[index - weave.first];
                    if (!problem_.stage(index).workload) {
                        add_stripe(weave, index, std::move(step), progress[index - weave.first]);
                        continue;
                    }
                    if (!source)
                        source = slot.work(index).slices ? weights_for(slot, index, slice)
                                                         : operand_for(slot, index, slice);
                    add_kernel(slot, index, std::move(step), *source);
                }
            for (Int index = weave.first; index <= weave.last; ++index)
                if (slot.work(index).slices) sources[index - weave.first] = nullopt;
        }
    }

    vector<Progress> progress_of(const Interleaving& weave) const {
        vector<Progress> all(weave.last + 1 - weave.first);
        StepCounts counts;
        for (Int index = weave.first; index <= weave.last; ++index) {
            if (problem_.stage(index).workload) continue;
            StepCounter().count(counts, weave, index);
            for (auto [shape, count] : counts)
                all[index - weave.first].elements += shape.elements() * count;
        }
        return all;
    }

    void add_stripe(const Interleaving& weave, Int index, Step step, Progress& progress) {
        Int cycles = own_cycles(weave, index), before = progress.done;
        progress.done += step.ofm->shape.elements();
        auto share = [&](Int done) {
            return Int(static_cast<__int128>(cycles) * done / progress.elements);
        };
        add_off_npu(problem_.stage(index), std::move(step), share(progress.done) - share(before));
    }

    void add_kernel(const Slot& slot, Int index, Step step, const Source& source) {
        const Stage& stage = problem_.stage(index);
        const Workload& workload = *stage.workload;
        const StageWork& work = slot.work(index);
        if (source.load) {
            Load& load = loads_[*source.load];
            load.last_use = length(steps_);
            auto is_copied = [&](const FeatureMap& each) {
                return each.buffer == load.source.buffer;
            };
            if (!work.slices)
                std::find_if(step.inputs.begin(), step.inputs.end(), is_copied)->buffer =
                    load.buffer;
        }
        Shape shape = step.ofm->shape;
        const Block& block =
            shape == work.stripe ? *work.block : work.choices->beside(shape, *work.block);
        step.workload = &workload, step.block = block.shape,
        step.mode = block.mode - workload.modes.data();
        step.weights = source.weights, step.scales = source.scales;
        if (stage.table)
            step.tables = {seat_table(stage)};
        else if (device_.npu.table_is_shared)
            tables_.lose(length(steps_));
        if (workload.rearranges()) step.ofm = as_stored(*step.ofm, workload);
        if (workload.resampling) step.padding = resize_phase(stage, step.padding);
        steps_.push_back(std::move(step));
        leeways_.push_back(
            {work.load_cycles * shape.height / work.stripe.height, slot.cascade.quiet});
    }

    Source weights_for(const Slot& slot, Int index, Int slice) {
        const Stage& stage = problem_.stage(index);
        const StageWork& work = slot.work(index);
        const WeightSlice& own = work.slices->at(slice);
        Span home = flash_.home_of(own, {stage.part, own.channels, work.block->shape.depth,
                                         work.block->mode - stage.workload->modes.data()});
        Source source;
        if (slot.cascade.buffers(index) && !is_resident(home))
            source.load = add_load(slot, index, slice, home);
        Int buffer = source.load ? loads_[*source.load].buffer : home.buffer;
        for (auto [offset, size] : own.weights) source.weights.push_back({buffer, offset, size});
        for (auto [offset, size] : own.scales) source.scales.push_back({buffer, offset, size});
        return source;
    }

    Source operand_for(const Slot& slot, Int index, Int slice) {
        const Access* constant = problem_.constant_of(index);
        if (!constant || !slot.cascade.buffers(index)) return {};
        Span home{constant->storage, 0, slot.work(index).buffer_bytes};
        return {{}, {}, is_resident(home) ? nullopt : optional(add_load(slot, index, slice, home))};
    }

    Int add_load(const Slot& slot, Int index, Int slice, Span source) {
        Int position = length(steps_), copies = slot.cascade.copies, home = slot.weights_offset;
        Tenant room{home, home + slot.run->room_bytes(slot.in_room) * copies, positions_.start,
                    positions_.stop - 1};
        optional<Int> booked_from;
        if (auto found = bookings_.find({index, length(passes_) - 1}); found != bookings_.end()) {
            const Booking& booking = *found->second;
            home = booking.offset, booked_from = passes_[booking.first];
            for (auto before = booking.stages.begin(); *before != index; ++before)
                home += slot.work(*before).slices->at(slice).home.size;
        } else {
            for (auto before = slot.in_room.begin(); *before != index; ++before)
                home += slot.work(*before).buffer_bytes * copies;
            home += slice % copies * slot.work(index).buffer_bytes;
        }
        Int earliest = floorplan_.forbidden & Technique::PREFETCH ? position : stream_start_;
        double cycles = load_pace(device_, source.length).cycles();
        loads_.push_back({source, problem_.stage(index).part, cycles, earliest, position, position,
                          home, room, booked_from, length(buffers_)});
        Buffer copy = buffers_[source.buffer];
        copy.memory = Memory::Sram, copy.encoding = nullopt;
        buffers_.push_back(copy);
        return length(loads_) - 1;
    }

    Range seat_table(const Stage& stage) {
        Int position = length(steps_);
        Span source = flash_.home_of(*stage.table);
        auto [slot, free_from] = tables_.use(source, position);
        Int offset = slot * TABLE_SLOT_BYTES;
        if (free_from) {
            Int earliest = *free_from ? min(*free_from + 1, position) : 0;
            loads_.push_back({source, stage.part,
                              load_pace(device_, source.length, nullopt).cycles(), earliest,
                              position, position, offset});
        }
        return {offset, offset + source.length};
    }

    Program with_loads() {
        Program program;
        program.steps.reserve(steps_.size() + loads_.size());
        auto load = loads_.begin();
        for (Int position = 0; position < length(steps_); ++position) {
            for (; load != loads_.end() && load->issued_at == position; ++load) {
                if (load->room) buffers_[load->buffer].offset = load->offset;
                Span destination{load->buffer, load->room ? 0 : load->offset, load->source.length};
                program.steps.push_back(Step::copying(load->source, destination, load->part));
            }
            program.steps.push_back(std::move(steps_[position]));
        }
        for (const Buffer& each : buffers_) program.buffers.push_back({each.memory, each.offset});
        return program;
    }
};

// What tells one lowered schedule from another.
struct Figures {
    Int sram_bytes = 0, constant_bytes = 0, command_bytes = 0, encoded_weight_bytes = 0;
    Int npu_cycles = 0, cpu_cycles = 0;
    FIELDS(sram_bytes, constant_bytes, command_bytes, encoded_weight_bytes, npu_cycles, cpu_cycles)
};

inline Figures figures_of(const Device& device, const Lowered& lowered) {
    Figures figures{.encoded_weight_bytes = lowered.encoded_weight_bytes};
    for (const Buffer& each : lowered.buffers) {
        if (each.memory == Memory::Sram)
            figures.sram_bytes = max(figures.sram_bytes, each.offset + each.size);
        if (each.memory == Memory::Flash)
            figures.constant_bytes = max(figures.constant_bytes, each.offset + each.size);
    }
    auto step = lowered.program.steps.begin();
    for (const Moment& moment : time_program(device, lowered.program, Memory::Flash, false)) {
        figures.npu_cycles += moment.charged, figures.command_bytes += step->command_bytes;
        figures.cpu_cycles += (step++)->unit == Unit::Cpu ? moment.end - moment.start : 0;
    }
    return figures;
}
