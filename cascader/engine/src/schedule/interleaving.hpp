// The stripes of a cascade, their order, and the rings that this order allows.
//
// It starts at the cascade's last stage and grows towards its first, so one interleaving serves
// every cascade that ends at the same place. Each stripe gets a *time*: that of the first step that
// needs its rows. Running steps by time, and at equal times by stage, produces rows only on demand,
// through forks and joins too. A ring then needs the most rows that ever lie between the newest row
// written and the oldest row still to be read. For two 3x3 convolutions in stripes of 2:
//
//     second   rows 0-2 at t=0 read rows 0-3     rows 2-4 at t=1 read rows 1-5
//     first    rows 0-1, 1-3 by t=0              rows 3-5 at t=1: ring of 5 - 1 = 4 rows
//
// An upward cascade is the same with every row numbered from the bottom.
#pragma once

#include "lanes.hpp"
#include "membership.hpp"

class Interleaving {
public:
    const Problem& problem;
    Int first = 0, last = 0;
    Tiling tiling;
    RingBlock block;
    Int born_bytes = 0;   // of SRAM for the whole tensors that the cascade creates
    vector<Int> outputs;  // the storages of those that fill from one end
    vector<Int> sources;  // those in SRAM that it reads, and that no later stage does
    Int techniques = 0;
    bool wants_padding = false;  // some ring would be smaller with `Tiling::unpadded`
    bool wants_refills = false;  // some would be otherwise without `Tiling::rolls_only`

    explicit Interleaving(const Problem& its_problem) : problem(its_problem) {}

    // With no stage yet. The search does this so often that memory is kept for the next.
    void restart(Int its_last, const Tiling& its_tiling) {
        first = its_last + 1, last = its_last, tiling = its_tiling;
        block.clear(), outputs.clear(), sources.clear();
        born_bytes = 0, wants_padding = wants_refills = false;
        techniques = (tiling.height ? Technique::STRIPES : 0) |
                     (tiling.bands > 1 ? Technique::TILES | Technique::REFILLING : 0) |
                     (tiling.recompute ? Technique::REFILLING
                      : tiling.height  ? Technique::ROLLING
                                       : 0);
    }

    // Whether its stages can run that way.
    bool become(const Stretch& stretch) {
        restart(stretch.last, stretch.tiling);
        while (first > stretch.first)
            if (!extend()) return false;
        return true;
    }

    // Takes in the stage before the first, if it can be part of this cascade.
    bool extend() {
        Int index = first - 1;
        Membership membership(problem, index, last, tiling);
        if (!membership.is_admitted()) return false;
        const Stage& stage = problem.stage(index);
        const Storage& storage = problem.written(index);
        Refill refill = membership.refill();
        bool refills =
            refill == Refill::Always || (refill == Refill::IfUnpadded && tiling.unpadded);
        wants_padding |= refill == Refill::IfUnpadded;
        wants_refills |= index < last && !storage.seam && !stage.in_order;
        if (refills && !stage.in_order) techniques |= Technique::REFILLING;
        if (index < last && tiling.depth) techniques |= Technique::DEPTH_SLICES;
        if (membership.forks()) techniques |= Technique::FORKS;
        if (index < last)
            techniques |= Technique::STRIPES | (tiling.recompute ? 0 : Technique::ROLLING);

        if (length(lanes_) <= last - index) lanes_.emplace_back();
        Lane& own = lanes_[last - index];
        const auto& demands = demands_on(storage);
        lay_lane(own, index, demands, refills);
        first = index, own.ring = nullopt;
        if (index == storage.first) create(own, stage.write().storage, demands, refills);
        std::erase(sources, stage.write().storage);
        if (own.needs.size() < stage.reads.size()) own.needs.resize(stage.reads.size());
        for (Int operand = 0; operand < length(stage.reads); ++operand)
            add_need(own, stage, operand);
        return true;
    }

    const Lane& lane(Int index) const { return lanes_[last - index]; }

    const Ring* ring_of(const Storage& storage) const {
        bool is_own = first <= storage.first && storage.first <= last &&
                      &problem.written(storage.first) == &storage;
        return is_own && lane(storage.first).ring ? &*lane(storage.first).ring : nullptr;
    }
    const Ring* ring_of(const Access& access) const { return ring_of(problem.storage(access)); }

    // Of all its stages, in one band or slice.
    Int stripes() const {
        Int count = 0;
        for (Int index = first; index <= last; ++index) count += length(lane(index).time);
        return count;
    }

    // The storage's row at which a region starts, in the direction of the cascade.
    Int top(const Access& access) const {
        if (!access.origin || access.split > 1) return 0;
        if (!tiling.upward) return access.origin->height;
        return problem.storage(access).shape.height - access.shape.height - access.origin->height;
    }

    // The latest stage first. They last until the next call.
    const vector<Demand>& demands_on(const Storage& storage) const {
        demands_.clear();
        for (auto [stage, operand] : storage.readings)
            if (first <= stage && stage <= last)
                demands_.push_back({stage, &lane(stage).time, &lane(stage).needs[operand]});
        return demands_;
    }

    const vector<Int>& oldest_during(const Lane& own, const vector<Demand>& demands,
                                     Int stage) const {
        oldest_rows(oldest_, demands, own.time, stage);
        return oldest_;
    }

private:
    static constexpr Int ROW_TIME = 1024 * 729 * 25;  // divides by the strides of any real cascade
    vector<Lane> lanes_;                              // from the last stage backwards
    mutable vector<Demand> demands_;
    mutable vector<Int> oldest_;

    void lay_lane(Lane& own, Int index, const vector<Demand>& demands, bool refills) const {
        const Stage& stage = problem.stage(index);
        auto [height, width, _] = stage.shape();
        Int rows = tiling.rows_of(last - index),
            step = rows ? round_up(rows, stage.quantum) : height;
        if (index < last && tiling.bands > 1)
            cover(own.columns, demands, &Need::columns, width, stage.quantum);
        else
            cut_into(own.columns, width, round_up(ceil_div(width, tiling.bands), stage.quantum));
        if (demands.empty()) {  // a stage that nothing here waits for keeps pace with the last one
            own.row_time = max<Int>(problem.stage(last).shape().height * ROW_TIME / height, 1);
            cut_into(own.rows, height, step);
            own.time.clear();
            for (Range each : own.rows) own.time.push_back(each.start * own.row_time);
        } else if (refills) {
            cover(own.rows, demands, &Need::rows, height, stage.quantum);
            own.time = *demands[0].time, own.row_time = demands[0].need->row_time;
        } else {
            // Ending stripes where the nearest reader's windows end leaves no row waiting.
            bool is_aligned = stage.quantum > 1 || !stage.workload || step >= height;
            cut_into(own.rows, height, step,
                     is_aligned ? 0 : modulo(demands.back().need->rows[0].stop, step));
            own.row_time = NEVER;
            for (const Demand& each : demands)
                own.row_time = min(own.row_time, each.need->row_time);
            time_on_demand(own, demands, step);
        }
    }

    void add_need(Lane& own, const Stage& stage, Int operand) {
        const Access& access = stage.reads[operand];
        const Storage& storage = problem.storage(access);
        if (storage.memory == Memory::Flash) return;
        Need& need = own.needs[operand];
        auto [down, across, _] = stage.reaches[operand];
        if (tiling.upward) down = down.mirrored(stage.shape().height);
        Int y = top(access), x = access.origin ? access.origin->width : 0;
        need.rows.resize(own.rows.size()), need.columns.clear();
        for (Int n = 0; n < length(own.rows); ++n) {
            auto [low, high] = down.needed(own.rows[n]);
            need.rows[n] = {floor_div(low, access.split) + y, ceil_div(high, access.split) + y};
        }
        if (tiling.bands > 1)
            for (Range band : own.columns)
                need.columns.push_back(
                    {across.needed(band).start + x, across.needed(band).stop + x});
        need.row_time = max<Int>(
            floor_div(own.row_time * down.upscale * access.split, max<Int>(down.stride, 1)), 1);
        need.halo = down.halo();
        bool dies =
            storage.last <= last && storage.memory == Memory::Sram && storage.last_writer() < first;
        if (dies && !contains(sources, access.storage)) sources.push_back(access.storage);
    }

    void create(Lane& own, Int number, const vector<Demand>& demands, bool refilled) {
        const Storage& storage = problem.storages[number];
        bool is_interior =
            storage.last <= last && storage.is_private && storage.stripable && !demands.empty();
        if (auto ring = is_interior ? ring_for(storage, demands, refilled) : nullopt;
            ring && ring->size < storage.size)
            return block.add(storage, *(own.ring = ring));
        born_bytes += storage.sram_bytes();
        auto is_in_rows = [&](Int writer) {
            return writer > last || problem.stage(writer).write().origin;
        };
        if (storage.sram_bytes() &&
            std::all_of(storage.writers.begin(), storage.writers.end(), is_in_rows))
            outputs.push_back(number);
    }

    optional<Ring> ring_for(const Storage& storage, const vector<Demand>& demands,
                            bool refilled) const {
        bool is_seamless = refilled || !tiling.height;
        optional<Seam> seam = is_seamless ? Seam{storage.layout} : storage.seam;
        if (!seam) return nullopt;
        bool transient = is_seamless || std::none_of(demands.begin(), demands.end(),
                                                     [](auto& each) { return each.need->halo; });
        Int height = 0;
        for (Int writer : storage.writers) {
            const Lane& own = lane(writer);
            height = max(height, rows_held(own, demands, refilled));
            // What a Part off the NPU leaves in its ring, it may count on finding there.
            transient = transient && problem.stage(writer).workload &&
                        (is_seamless || is_read_at_once(own, demands));
        }
        const Lane& own = lane(storage.last_writer());
        Shape shape{round_up(height, seam->pitch), tiling.bands > 1 ? 0 : storage.shape.width,
                    storage.shape.depth};
        if (tiling.depth) shape.depth = min(tiling.depth, shape.depth);
        if (tiling.bands > 1)
            for (Range band : own.columns) shape.width = max(shape.width, band.size());
        // With the seam where a stripe ends, stripes that divide the ring never span it.
        Int edge = tiling.upward ? storage.shape.height - own.rows[0].stop : own.rows[0].stop;
        Int phase = modulo(edge - modulo(edge - seam->origin, seam->pitch), shape.height);
        return Ring{shape, seam->layout, storage.bytes_of(shape, seam->layout),
                    phase, refilled,     transient};
    }

    Int rows_held(const Lane& own, const vector<Demand>& demands, bool refilled) const {
        Int most = 0;
        if (!refilled) oldest_during(own, demands, 0);
        for (Int n = 0; n < length(own.rows); ++n)
            most =
                max(most, own.rows[n].stop - min(own.rows[n].start, refilled ? NEVER : oldest_[n]));
        return most;
    }

    bool is_read_at_once(const Lane& own, const vector<Demand>& demands) const {
        oldest_during(own, demands, last + 1);
        for (Int n = 0; n < length(own.rows); ++n)
            if (oldest_[n] < own.rows[n].stop) return false;
        return true;
    }
};
