// Where a schedule's feature maps lie, and where each cascade has room kept for its weights.
//
// Each cascade has a slot. Addresses are found in a finer time, that of *passes*: a cascade makes
// one for each slice of channels. A large load that is to run ahead has its bytes booked from the
// pass in which it starts, since it would seldom find a hole by luck.
#pragma once

#include "placement.hpp"
#include "runs.hpp"

// The memory of one storage.
struct Plot {
    Memory memory;
    Int offset, size;
    Int first, last;  // slots
    const Ring* ring = nullptr;
};

// SRAM for the weights that some stages use in one pass, and for their loads before it.
struct Booking {
    vector<Int> stages;
    Int size;
    Int first, last;  // passes, counted through the whole schedule
    Int offset = 0;
};

struct Slot {
    Cascade cascade;
    Run* run;             // as the addresses call for; none for a whole CPU operator
    vector<Int> in_room;  // the buffered stages that have no booking
    Int weights_offset = 0;

    const StageWork& work(Int index) const { return run->work(index, cascade.buffers(index)); }
};

// It is placed within the budget, or else as low as can be.
class Floorplan {
public:
    const Problem& problem;
    const Int forbidden;           // techniques
    vector<optional<Plot>> plots;  // by storage; none for a constant
    vector<Slot> slots;
    vector<Booking> bookings;
    Int sram_bytes = 0;
    optional<Int> crowded_slot;  // where room ran out, if `sram_bytes` is above the budget

    Floorplan(Runs& runs, const Schedule& schedule, Int budget_bytes, Int its_forbidden,
              vector<Booking> its_bookings = {})
        : problem(runs.problem),
          forbidden(its_forbidden),
          plots(problem.storages.size()),
          bookings(std::move(its_bookings)) {
        add_slots(runs, schedule);
        add_whole_plots();
        vector<Int> ring_offsets = place_in_sram(runs, budget_bytes);
        for (Memory memory : {Memory::Dram, Memory::Io, Memory::Stream}) place_plainly(memory);
        for (Int slot = 0; slot < length(slots); ++slot)
            if (slots[slot].run) add_rings(runs, slot, ring_offsets[slot]);
    }

private:
    bool may_share(const Cascade& cascade) const {
        return !(forbidden &
                 (cascade.tiling.is_whole() ? Technique::IN_PLACE : Technique::OVERLAP));
    }

    void add_slots(Runs& runs, const Schedule& schedule) {
        vector<char> is_booked(problem.count());
        for (const Booking& each : bookings)
            for (Int stage : each.stages) is_booked[stage] = true;
        for (const Cascade& cascade : schedule) {
            Slot& slot =
                slots.emplace_back(Slot{cascade, runs.of(cascade.stretch()), cascade.buffered});
            if (!slot.run &&
                (cascade.first < cascade.last || problem.stage(cascade.first).workload))
                throw Refusal("Those Parts cannot run as one cascade in that tiling.");
            std::erase_if(slot.in_room, [&](Int stage) { return is_booked[stage]; });
        }
    }

    void add_whole_plots() {
        vector<Int> slot_of;
        for (Int slot = 0; slot < length(slots); ++slot)
            slot_of.resize(slots[slot].cascade.last + 1, slot);
        auto slot_at = [&](Int stage) {
            return slots.empty() ? 0 : slot_of[std::clamp<Int>(stage, 0, length(slot_of) - 1)];
        };
        for (Int number = 0; number < length(plots); ++number) {
            const Storage& each = problem.storages[number];
            Int first = slot_at(each.first);
            bool is_ring =
                !slots.empty() && slots[first].run && slots[first].run->weave.ring_of(each);
            if (!is_ring && each.memory != Memory::Flash)
                plots[number] = Plot{each.memory, 0, each.size, first, slot_at(each.last)};
        }
    }

    // The storages whose plots are there, and for each storage its place in that list.
    pair<vector<Int>, vector<Int>> held_in(Memory memory) const {
        vector<Int> held, position(plots.size());
        for (Int number = 0; number < length(plots); ++number)
            if (plots[number] && plots[number]->memory == memory)
                position[number] = length(held), held.push_back(number);
        return {held, position};
    }

    // Gives the offset of each slot's rings.
    vector<Int> place_in_sram(Runs& runs, Int budget_bytes) {
        auto [held, position] = held_in(Memory::Sram);
        // An input that nothing reads must only lie apart from the others, in a pass of their own.
        bool has_unread = std::any_of(held.begin(), held.end(), [&](Int number) {
            return problem.storages[number].last < 0;
        });
        vector<Int> starts = {has_unread};
        for (const Slot& slot : slots)
            starts.push_back(starts.back() + count_passes(problem, slot.cascade));
        if (slots.empty()) starts.push_back(starts.back() + 1);
        vector<Claim> claims;
        for (Int number : held) {
            const Storage& storage = problem.storages[number];
            const Plot& plot = *plots[number];
            claims.push_back({plot.size, storage.first < 0 ? 0 : starts[plot.first],
                              storage.last < 0 ? 0 : starts[plot.last + 1] - 1});
        }
        for (Int slot = 0; slot < length(slots); ++slot)
            add_claims(claims, runs, slots[slot], {starts[slot], starts[slot + 1]}, position);
        for (const Booking& each : bookings)
            claims.push_back({each.size, each.first + has_unread, each.last + has_unread});

        Placement placement = bookings.empty() ? place(claims, budget_bytes, problem.effort)
                                               : place_with_loads(claims, length(bookings),
                                                                  budget_bytes, problem.effort);
        auto offset = placement.offsets.begin();
        vector<Int> ring_offsets;
        for (Int number : held) plots[number]->offset = *offset++;
        for (Slot& slot : slots) ring_offsets.push_back(*offset++), slot.weights_offset = *offset++;
        for (Booking& each : bookings) each.offset = *offset++;
        sram_bytes = placement.height;
        if (auto pass = placement.crowded_slot)
            crowded_slot = max<Int>(
                std::upper_bound(starts.begin(), starts.end() - 1, *pass) - starts.begin() - 1, 0);
        return ring_offsets;
    }

    // One for the cascade's rings and one for its weights; and what may lie over its inputs.
    void add_claims(vector<Claim>& claims, Runs& runs, const Slot& slot, Range passes,
                    const vector<Int>& position) const {
        Run *run = slot.run,
            *reverse = run && may_share(slot.cascade) ? runs.reverse_of(*run) : nullptr;
        Int rings = length(claims), room = 0;
        for (Run* each : {run, reverse})
            if (each) room = max(room, each->room_bytes(slot.in_room) * slot.cascade.copies);
        for (Int size : {run ? run->weave.block.size : 0, room})
            claims.push_back({size, passes.start, passes.stop - 1});
        if (!run || !may_share(slot.cascade)) return;
        for (const Overlap& overlap : run->overlaps) {
            Sharing sharing{position[overlap.source], overlap.lead_bytes, nullopt,
                            overlap.in_place};
            if (reverse) {
                sharing.above_bytes = overlap.size;
                for (const Overlap& other : reverse->overlaps)
                    if (other.source == overlap.source && other.tenant == overlap.tenant)
                        sharing.above_bytes = other.lead_bytes;
            }
            if (run->weave.tiling.upward) std::swap(sharing.below_bytes, sharing.above_bytes);
            claims[overlap.tenant == Overlap::RINGS ? rings : position[overlap.tenant]].sharing =
                sharing;
        }
    }

    void place_plainly(Memory memory) {
        auto [held, position] = held_in(memory);
        if (held.empty()) return;
        vector<Claim> claims;
        for (Int number : held) {  // the caller owns each of those that are held apart for good
            const Plot& plot = *plots[number];
            claims.push_back(memory == Memory::Io ? Claim{plot.size, 0, 0}
                                                  : Claim{plot.size, plot.first, plot.last});
        }
        for (const Slot& slot : slots) {
            if (memory != Memory::Dram || !slot.cascade.tiling.is_whole() ||
                !may_share(slot.cascade))
                continue;
            auto source = overwritten(problem, slot.cascade.last);
            if (source && problem.storages[*source].memory == memory)
                claims[position[problem.stage(slot.cascade.last).write().storage]].sharing =
                    Sharing{position[*source], {}, {}, true};
        }
        vector<Int> live = live_bytes(claims);
        vector<Int> offsets =
            place(claims, *std::max_element(live.begin(), live.end()), problem.effort).offsets;
        for (Int number : held) plots[number]->offset = offsets[position[number]];
    }

    // Running upwards, the first ring to be written lies at the end of their block.
    void add_rings(Runs& runs, Int slot, Int start) {
        Run*& run = slots[slot].run;
        Int size = run->weave.block.size;
        if (must_turn(*run, start)) run = runs.reverse_of(*run);
        if (!run) throw std::logic_error("the addresses suit neither direction of a cascade");
        const Interleaving& weave = run->weave;
        weave.block.for_each_extent([&](Int creator, Range bytes) {
            const Ring& ring = *weave.lane(creator).ring;
            Int offset = start + (weave.tiling.upward ? size - bytes.stop : bytes.start);
            plots[problem.stage(creator).write().storage] =
                Plot{Memory::Sram, offset, ring.size, slot, slot, &ring};
        });
    }

    bool must_turn(const Run& run, Int rings) const {
        return std::any_of(run.overlaps.begin(), run.overlaps.end(), [&](const Overlap& each) {
            const Plot& source = *plots[each.source];
            Int distance = (each.tenant == Overlap::RINGS ? rings : plots[each.tenant]->offset) -
                           source.offset;
            if (run.weave.tiling.upward) distance = source.size - each.size - distance;
            return !may_run_down(distance, each.size, source.size, each.lead_bytes);
        });
    }
};
