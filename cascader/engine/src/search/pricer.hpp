// What a cascade would take: its exact rings and overlap, and its estimated cycles and loads.
#pragma once

#include <bitset>

#include "../schedule/overlap.hpp"
#include "estimates.hpp"

constexpr Int MOST_STAGES = 192;          // of a cascade whose weights can be chosen
using Subset = std::bitset<MOST_STAGES>;  // the stages that buffer, from the last backwards

struct Price {
    Int sram_bytes = 0;         // with room for one of each of its loads
    Int apart_bytes = 0;        // the same if no map lies over another
    double cycles = 0;          // once the weights that it buffers are in SRAM
    double idle_cycles = 0;     // of loading that fit beside it; -1 if no load may pass it
    double load_cycles = 0;     // of all its loads
    double ahead_cycles = 0;    // of loading that its first steps cannot hide
    double drag = 0;            // the cycles that it loses for each cycle of loading beside it
    double restart_cycles = 0;  // that a step loses if it must wait for a whole load
    Int load_bytes = 0;         // of one slice
    Int slices = 1, steps = 1, techniques = 0;
    FIELDS(sram_bytes, apart_bytes, cycles, idle_cycles, load_cycles, ahead_cycles, drag,
           restart_cycles, load_bytes, slices, steps, techniques)
};

struct Candidate {
    Price price;
    Cascade cascade;
    vector<Copy> loads;  // in the order of their use; with slices, one stands for each
    FIELDS(price, cascade, loads)

    Int bytes_without(Int forbidden) const {
        Int sharing = cascade.tiling.is_whole() ? Technique::IN_PLACE : Technique::OVERLAP;
        return forbidden & sharing ? price.apart_bytes : price.sram_bytes;
    }
};

// Follows an interleaving as it grows, and prices again only the stages that a new one affects.
class Pricer {
public:
    Interleaving weave;

    explicit Pricer(const Problem& problem)
        : weave(problem), problem_(problem), device_(problem.device), facts_(problem.count()) {
        constexpr Int OPENING_BYTES = 300;  // a stream's first step sets every register
        // While a load waits for its first bytes, the commands of a step can pass.
        latency_cycles_ = min(load_pace(device_, ALIGNMENT).head,
                              command_cost(device_, TYPICAL_COMMAND_BYTES / 2).fetch.bus_cycles);
        opening_cycles_ = command_cost(device_, OPENING_BYTES).cycles,
        load_share_ = load_share(device_);
    }

    void restart(Int last, const Tiling& tiling) { weave.restart(last, tiling); }

    bool extend() {
        if (weave.last + 1 - weave.first == MOST_STAGES || !weave.extend()) return false;
        Int index = weave.first;
        if (length(stages_) <= weave.last - index) stages_.emplace_back();
        of(index).is_stale = true;
        if (index < weave.last) of(index + 1).is_stale = true;
        if (weave.lane(index).ring) {
            for (auto reading : problem_.written(index).readings) of(reading.stage).is_stale = true;
            for (Int writer : problem_.written(index).writers) of(writer).is_stale = true;
        }
        return true;
    }

    // Whether its stages can run that way. If so, it is priced.
    bool become(const Stretch& stretch) {
        restart(stretch.last, stretch.tiling);
        while (weave.first > stretch.first)
            if (!extend()) return false;
        return refresh(map_bytes(weave)), true;
    }

    // All that follows needs this after the last extension.
    void refresh(MapBytes maps) {
        maps_ = maps;
        for (Int index = weave.first; index <= weave.last; ++index)
            if (of(index).is_stale) count_steps(index);
        for (Int index = weave.first; index <= weave.last; ++index)
            if (std::exchange(of(index).is_stale, false)) price_stage(index);
    }

    // The cycles with no weights in SRAM, and with all that gain by it.
    pair<double, double> slowest_and_fastest() const {
        double slow = 0, fast = 0;
        for (Int back = 0; back <= weave.last - weave.first; ++back) {
            auto& [streamed, buffered] = stages_[back].efforts;
            double own = max(streamed.cycles, streamed.bus_cycles);
            slow += own, fast += stages_[back].copy ? min(own, buffered.cycles) : own;
        }
        return {slow, fast};
    }

    struct Gain {
        double cycles;
        Int size, back;
    };

    // What each stage would gain by buffering, with this share of its load in view. Best value
    // first.
    const vector<Gain>& gains(double shown_share) {
        gains_.clear();
        for (Int back = 0; back <= weave.last - weave.first; ++back) {
            if (!stages_[back].copy) continue;
            auto& [streamed, buffered] = stages_[back].efforts;
            auto [size, load_cycles] = *stages_[back].copy;
            // Even where it is no faster, it may leave more of the bus to other loads.
            double freed = streamed.bus_cycles - buffered.bus_cycles - load_cycles;
            double gain = max(max(streamed.cycles, streamed.bus_cycles) - buffered.cycles -
                                  shown_share * load_cycles,
                              freed / 2);
            if (gain > 0) gains_.push_back({gain, size, back});
        }
        sort_by(gains_, [](const Gain& each) { return -each.cycles / each.size; });
        return gains_;
    }

    Price price(const Subset& buffered) const {
        Price price{.steps = 0, .techniques = weave.techniques};
        double bus = 0, sram = 0, share = 0, owed = 0;
        Int loads = 0, count = weave.last + 1 - weave.first;
        bool is_on_npu = true;
        for (Int back = count; back--;) {
            const Effort& effort = stages_[back].efforts[buffered[back]];
            if (buffered[back]) {
                auto [size, cycles] = *stages_[back].copy;
                ++loads, price.load_bytes += size, price.load_cycles += cycles;
                price.ahead_cycles = max(price.ahead_cycles, owed += cycles);
            }
            owed -= max(effort.cycles - effort.bus_cycles, 0.0) / effort.steps;
            price.cycles += effort.cycles, price.steps += effort.steps;
            bus += effort.bus_cycles, sram += effort.sram_cycles,
                share += bus_share(effort.cycles, effort.bus_cycles);
            is_on_npu &= stages_[back].choices[0] != nullptr;
        }
        price.restart_cycles = stages_[count - 1].efforts[buffered[count - 1]].restart_cycles;
        if (problem_.stage(weave.first).workload &&
            !(weave.first && problem_.stage(weave.first - 1).workload))
            price.cycles += price.restart_cycles + opening_cycles_, bus += opening_cycles_ / 2;
        price.cycles = max(price.cycles, bus);
        if (weave.tiling.depth && loads) {
            price.slices = loads =
                ceil_div(problem_.stage(weave.last).shape().depth, weave.tiling.depth);
            price.ahead_cycles = price.load_cycles, price.load_cycles *= price.slices;
        }
        // A load takes more than the idle bus from a step that streams, and some of the SRAM's
        // time.
        double free = price.cycles - bus + loads * latency_cycles_;
        price.idle_cycles = (share + loads * latency_cycles_) /
                            (1 - crowding(load_share_ + sram / max(price.cycles, 1.0)));
        price.drag = max(1 - free / max(price.idle_cycles, 1.0), 0.0);
        if (!is_on_npu)
            price.idle_cycles = -1, price.ahead_cycles = price.load_cycles / price.slices;
        price.sram_bytes = maps_.overlapped + price.load_bytes,
        price.apart_bytes = maps_.apart + price.load_bytes;
        return price;
    }

    // These two need only the stretch, whatever is being priced now.
    Candidate candidate(const Stretch& stretch, const Subset& buffered, const Price& price) {
        Candidate found{price, {stretch.first, stretch.last, stretch.tiling}, {}};
        found.cascade.buffered.reserve(buffered.count()), found.loads.reserve(buffered.count());
        for (Int index = stretch.first; index <= stretch.last; ++index) {
            if (!buffered[stretch.last - index]) continue;
            found.cascade.buffered.push_back(index);
            if (!stretch.tiling.depth) found.loads.push_back(*copy_for(index, 0));
        }
        if (stretch.tiling.depth && buffered.any())
            found.loads = {{price.load_bytes, price.load_cycles / price.slices}};
        return found;
    }

    optional<Copy> copy_for(Int index, Int depth) {
        auto& whole = facts_[index].whole_copy;
        if (!whole)
            whole = copy_of(device_, device_.can_buffer() ? slice_bytes(problem_, index, 0) : 0);
        if (!whole->size || (depth && problem_.constant_of(index))) return nullopt;
        if (!depth) return whole;
        Int mean_bytes = whole->size / ceil_div(problem_.stage(index).shape().depth, depth);
        return Copy{slice_bytes(problem_, index, depth), copy_of(device_, mean_bytes).cycles};
    }

    Candidate candidate(const Subset& buffered) {
        return candidate({weave.first, weave.last, weave.tiling}, buffered, price(buffered));
    }

    Subset subset_of(const vector<Int>& buffered) const {
        Subset subset;
        for (Int index : buffered)
            subset[weave.last - index] = stages_[weave.last - index].copy.has_value();
        return subset;
    }

    const Effort& effort(Int index, bool buffered) const {
        return stages_[weave.last - index].efforts[buffered];
    }
    BlockChoices* choices(Int index, bool buffered) const {
        return stages_[weave.last - index].choices[buffered];
    }

private:
    using Choices = array<BlockChoices*, 2>;  // with streamed weights, and with buffered ones
    struct PricedStage {
        bool is_stale;
        StepCounts steps;
        Int count;
        Choices choices;
        array<Effort, 2> efforts;
        optional<Copy> copy;  // of one slice, if it can buffer
    };
    // What no tiling changes.
    struct Facts {
        vector<pair<Int, Choices>> choices;  // by which operands are rings, and in what layout
        optional<Copy> whole_copy;
    };
    const Problem& problem_;
    const Device& device_;
    double latency_cycles_, opening_cycles_, load_share_;
    vector<PricedStage> stages_;  // from the last backwards
    vector<Facts> facts_;
    MapBytes maps_ = {};
    StepCounter counter_;
    vector<Gain> gains_;

    PricedStage& of(Int index) { return stages_[weave.last - index]; }

    Choices choices_for(Int index, const Interleaving* rings) {
        const Stage& stage = problem_.stage(index);
        Int code = 0;
        for (auto* accesses : {&stage.reads, &stage.writes})
            for (const Access& each : *accesses) {
                const Ring* ring = rings ? rings->ring_of(each) : nullptr;
                code = 3 * code + (ring ? 1 + Int(ring->layout) : 0);
            }
        for (auto& [its_code, known] : facts_[index].choices)
            if (its_code == code) return known;
        auto blocks = [&](bool buffered) { return &blocks_for(problem_, index, rings, buffered); };
        return facts_[index]
            .choices
            .emplace_back(code, Choices{blocks(false), blocks(copy_for(index, 0).has_value())})
            .second;
    }

    void count_steps(Int index) {
        PricedStage& own = of(index);
        counter_.count(own.steps, weave, index);
        own.count = count_of(own.steps), own.copy = copy_for(index, weave.tiling.depth);
        own.choices = problem_.stage(index).workload ? choices_for(index, &weave) : Choices{};
    }

    void price_stage(Int index) {
        const Stage& stage = problem_.stage(index);
        PricedStage& own = of(index);
        if (!stage.workload)
            return own.efforts.fill(
                {.cycles = double(own_cycles(weave, index)), .steps = own.count});
        bool is_alone = weave.first == weave.last;
        for (int way = 0; way <= own.copy.has_value(); ++way)
            own.efforts[way] = with_table(
                device_, stage,
                effort_of(*own.choices[way], own.steps, forerunners_of(index, way), is_alone),
                is_alone);
    }

    Forerunners forerunners_of(Int index, bool buffered) {
        Forerunners found{producer_of(index, buffered)};
        if (index == weave.last || (found.producer && found.producer->steps >= of(index).count))
            return found;
        // A round ends before the first stage that takes its turn less often.
        Int end = index + 1;
        while (end < weave.last && 4 * of(end + 1).count >= 3 * of(end).count) ++end;
        if (!of(end).choices[0]) return found;
        found.later_stage = &of(end).choices[buffered]->best(of(end).steps[0].first).pace;
        found.later_steps = of(index + 1).count;
        return found;
    }

    optional<Producer> producer_of(Int index, bool buffered) {
        if (!index || !problem_.stage(index - 1).workload) return nullopt;
        const Stage& before = problem_.stage(index - 1);
        const auto& reads = problem_.stage(index).reads;
        if (std::none_of(reads.begin(), reads.end(),
                         [&](auto& each) { return each.storage == before.write().storage; }))
            return nullopt;
        if (index > weave.first) {
            const PricedStage& its = of(index - 1);
            return Producer{its.steps[0].first, &its.choices[buffered]->best(its.steps[0].first),
                            its.count};
        }
        Shape shape = before.shape();
        Int steps = before.is(Kind::Matmul) ? std::exchange(shape.height, 1) : 1;
        return Producer{shape, &choices_for(index - 1, nullptr)[buffered]->best(shape), steps};
    }
};
