// Every cascade that could be of use, in every tiling and with each choice of weights, priced.
//
// Those that another beats in every respect are left out, and one that uses a technique beats none
// that does without it. So the same catalogue serves searches that forbid some.
#pragma once

#include "tilings.hpp"

using Candidates = vector<Candidate>;  // for the same stages, the fastest first

class Catalogue {
public:
    const Problem& problem;
    vector<Candidates> whole;  // for each stage on its own and in one stripe

    explicit Catalogue(const Problem& its_problem)
        : problem(its_problem), pricer_(problem), striped_(problem.count()) {
        // A ring saves a spilled tensor's traffic as it saves another's SRAM, so both count here.
        auto is_held = [](const Storage& each) {
            return each.memory == Memory::Sram || each.movable;
        };
        cuts_ = problem.bytes_across(is_held);
        whole_bytes_.assign(cuts_.begin(), cuts_.end() - 1);
        for (const Storage& each : problem.storages)
            if (is_held(each) && each.first >= 0 && each.first < problem.count())
                whole_bytes_[each.first] += each.size;
        for (Int index = 0; index < problem.count(); ++index) whole.push_back(unstriped(index));
    }

    // Those that start at a stage and could be of use in a budget, with the cut at which they end.
    template <class Visit>
    void for_each_striped(Int first, Int budget_bytes, Int forbidden, Visit visit) {
        Int fullest = 0,
            tiers = forbidden & (Technique::OVERLAP | Technique::ROLLING) ? TIERS : STANDBY;
        for (Int last = first; last < problem.count() && last - first < most_stages(); ++last) {
            if (last > first && !is_worth_crossing(last, budget_bytes)) return;
            fullest = max(fullest, with_weights(last));
            if (!may_end(last, budget_bytes)) continue;
            // The costly tiers serve only where whole stages do not fit.
            bool is_forced = fullest >= budget_bytes || problem.is_small();
            for (Int tier = PLAIN; tier < (is_forced ? tiers : COSTLY); ++tier) {
                Ending& ending = striped_[last];
                if (last - first >= ending.surveyed[tier]) survey(last, tier, budget_bytes);
                if (last - first < length(ending.edges))
                    visit(last + 1, ending.edges[last - first].candidates[tier]);
            }
        }
    }

private:
    enum Tier {
        PLAIN,
        COSTLY,   // with bands, or with all shared rows computed again
        STANDBY,  // likewise, where plain stripes that overlap take no more bytes and no more steps
        TIERS
    };
    static constexpr Int THIN_ROWS =
        4;          // computing rows twice in place of padding pays only in these
    struct Entry {  // a tiling, before its weights are chosen
        MapBytes maps;
        double slow, fast;
        Int techniques, steps;
    };
    struct Offer {
        Price price;
        Int tiling;
        Subset buffered;
    };
    struct Merit {
        Int sram_bytes, apart_bytes, techniques;
        double hidden, opening,
            busy;  // its cycles with all loads early, with the first awaited, and on the bus
    };
    // The cascades from one stage to another.
    struct Edge {
        Int unstriped_bytes = 0;  // the most that any of its stages takes whole
        bool may_start = false;
        vector<Entry> entries = {};
        vector<Merit> merits = {};
        vector<Offer> offers = {};
        array<Candidates, TIERS> candidates = {};
    };
    struct Ending {
        vector<Edge> edges;               // by how many stages each starts before the last
        array<Int, TIERS> surveyed = {};  // how many of those, for each tier
    };
    Pricer pricer_;
    vector<Int> cuts_, whole_bytes_;
    vector<Ending> striped_;
    // These are for the survey that is under way.
    vector<Tiling> tilings_;
    Range backs_;
    Int tier_ = PLAIN;

    Int most_stages() const { return 48 * problem.effort; }

    Int with_weights(Int index) {
        return whole_bytes_[index] +
               min(pricer_.copy_for(index, 0).value_or(Copy{}).size, whole_bytes_[index]);
    }

    // Beside dedicated SRAM, stripes save traffic in any budget.
    bool is_negligible(Int size, Int budget_bytes) const {
        return size <= budget_bytes && !problem.device.has_dedicated_sram();
    }

    // A stage that takes little can run whole after the cascade.
    bool may_end(Int last, Int budget_bytes) {
        return (problem.stage(last).workload || problem.stage(last).divisible) &&
               !is_negligible(4 * with_weights(last), budget_bytes);
    }

    // Where little is alive, two cascades take hardly more than one.
    bool is_worth_crossing(Int cut, Int budget_bytes) const {
        return !is_negligible(8 * cuts_[cut], budget_bytes);
    }

    Candidates unstriped(Int index) {
        const Stage& stage = problem.stage(index);
        if (!stage.workload) {
            Int size = problem.cut_bytes[index];
            for (const Access& write : stage.writes)
                if (problem.storage(write).first == index)
                    size += problem.storage(write).sram_bytes();
            return {{{size, size, double(stage.cycles * stage.divisible), -1}, {index, index}, {}}};
        }
        vector<Int> depths =
            pricer_.copy_for(index, 0) ? slice_depths_for(pricer_, index) : vector<Int>();
        if (!depths.empty() && !contains(depths, 0)) depths.push_back(0);
        pricer_.become({index, index, {}});
        Candidates found = {pricer_.candidate(0)};
        for (Int depth : depths)
            pricer_.become({index, index, {.depth = depth}}), found.push_back(pricer_.candidate(1));
        sort_by(found, [](const Candidate& each) { return each.price.cycles; });
        return found;
    }

    // Goes on from where the last survey of these ended, as far back as this budget needs.
    void survey(Int last, Int tier, Int budget_bytes) {
        Ending& ending = striped_[last];
        if (ending.edges.empty()) ending.edges = edges_ending_at(last);
        Int reach = 1;
        while (reach <= last && is_worth_crossing(last + 1 - reach, budget_bytes)) ++reach;
        backs_ = {ending.surveyed[tier], min(reach, length(ending.edges))}, tilings_.clear(),
        tier_ = tier;
        while (backs_.size() > 0 && !ending.edges[backs_.stop - 1].may_start) --backs_.stop;
        if (backs_.size() > 0 && !(tier == STANDBY && problem.is_small())) {
            ask<optional<Int>>("surveying", last, problem.count());
            tier == PLAIN ? try_plain(last) : try_costly(last);
        }
        for (Int back = backs_.start; back < backs_.stop; ++back)
            ending.edges[back].candidates[tier] = unbeaten(last - back, last, ending.edges[back]);
        ending.surveyed[tier] = reach;
    }

    vector<Edge> edges_ending_at(Int last) const {
        vector<Edge> edges;
        Int narrowest = NEVER, unstriped_bytes = 0;
        for (Int first = last; first >= 0 && last - first < most_stages(); --first) {
            unstriped_bytes = max(unstriped_bytes, whole_bytes_[first]);
            // If some cut inside holds less than both ends, the two halves would each be smaller.
            edges.push_back({unstriped_bytes, narrowest > min(cuts_[first], cuts_[last + 1])});
            narrowest = min(narrowest, cuts_[first]);
        }
        return edges;
    }

    void try_plain(Int last) {
        for (Int height : heights_for(problem, last, false)) try_rolling(last, {.height = height});
        if (problem.is_small()) try_mixed_heights(last);
        for (Int depth = BRICK; depth <= 4 * BRICK && depth < problem.stage(last).shape().depth;
             depth += BRICK)
            walk(last, {.depth = depth}, [&] { return pricer_.weave.first < last; });
    }

    void try_costly(Int last) {
        for (Int bands : band_counts_for(problem, last))
            for (Int height : heights_for(problem, last, bands > 1)) {
                if (bands > 1) try_rolling(last, {.height = height, .bands = bands});
                try_both_ways(last, {.height = height, .bands = bands, .recompute = true},
                              [] { return true; });
            }
    }

    void try_rolling(Int last, Tiling tiling) {
        const Interleaving& weave = pricer_.weave;
        try_both_ways(last, tiling, [] { return true; });
        bool wants_padding = weave.wants_padding, refills = weave.techniques & Technique::REFILLING;
        auto with = [&](bool Tiling::* mode) {
            Tiling other = tiling;
            return other.*mode = true, other;
        };
        if (wants_padding && tiling.height <= THIN_ROWS)
            try_both_ways(last, with(&Tiling::unpadded), [&] { return weave.wants_padding; });
        if (refills && tiling.bands == 1)
            try_both_ways(last, with(&Tiling::rolls_only), [&] { return weave.wants_refills; });
    }

    // Cascades that overlap in a row must take turns in direction, so mostly only the first is
    // free.
    template <class IsNew>
    void try_both_ways(Int last, const Tiling& tiling, IsNew is_new) {
        const Interleaving& weave = pricer_.weave;
        auto may_turn = [&](Int first) {
            if (first > 0 && !problem.is_small()) return false;
            while (first <= last && !problem.stage(first).is_lopsided()) ++first;
            return first <= last;
        };
        walk(last, tiling, is_new);
        if (tiling.bands > 1 && tiling.height > 1 && !problem.is_small()) return;
        if (weave.first <= last && may_turn(weave.first))
            walk(last, tiling.turned(), [&] { return is_new() && may_turn(weave.first); });
    }

    void try_mixed_heights(Int last) {
        for (Int count = 2, mixes = 9; count <= min<Int>(backs_.stop, 3); ++count, mixes *= 3)
            for (Int mix = 0; mix < mixes; ++mix) {
                Tiling tiling{.height = 1};
                for (Int rest = mix; length(tiling.heights) < count; rest /= 3)
                    tiling.heights.push_back(1 << rest % 3);
                try_both_ways(last, tiling,
                              [&] { return pricer_.weave.first == last + 1 - count; });
            }
    }

    // Grows one tiling backwards, and notes each cascade on the way that takes less than whole
    // stages.
    template <class IsNew>
    void walk(Int last, const Tiling& tiling, IsNew is_new) {
        const Interleaving& weave = pricer_.weave;
        tilings_.push_back(tiling);
        pricer_.restart(last, tiling);
        auto& edges = striped_[last].edges;
        for (Int back = 0; back < backs_.stop; ++back) {
            Edge& edge = edges[back];
            if (!pricer_.extend() ||
                weave.born_bytes + weave.block.size >= edges[backs_.stop - 1].unstriped_bytes)
                return;
            if (back < backs_.start || !edge.may_start || !is_new()) continue;
            if (MapBytes maps = map_bytes(weave); maps.overlapped < edge.unstriped_bytes)
                note(edge, maps);
        }
    }

    Tier tier_of(const Edge& edge, MapBytes maps, Int steps) const {
        if (tier_ == PLAIN) return PLAIN;
        bool is_outdone =
            std::any_of(edge.entries.begin(), edge.entries.end(), [&](const Entry& other) {
                return other.steps <= steps && other.maps.overlapped <= maps.overlapped &&
                       !(other.techniques & Technique::REFILLING);
            });
        return is_outdone && !problem.is_small() ? STANDBY : COSTLY;
    }

    void note(Edge& edge, MapBytes maps) {
        Int steps = pricer_.weave.stripes() * pricer_.weave.tiling.bands;
        if (tier_of(edge, maps, steps) != tier_) return;
        pricer_.refresh(maps);
        auto [slow, fast] = pricer_.slowest_and_fastest();
        Entry own{maps, slow, fast, pricer_.weave.techniques, steps};
        for (const Entry& other : edge.entries)
            if (other.maps.overlapped <= maps.overlapped && other.fast <= own.fast &&
                other.slow <= own.slow && other.maps.apart <= maps.apart &&
                !(other.techniques & ~own.techniques) && !pricer_.weave.tiling.depth)
                return;
        if (!pricer_.weave.tiling.depth) edge.entries.push_back(own);
        for_each_subset([&](const Subset& buffered) {
            edge.offers.push_back({pricer_.price(buffered), length(tilings_) - 1, buffered});
        });
    }

    // Which stages buffer their weights: any of a few, or else ever more, best value first.
    template <class Visit>
    void for_each_subset(Visit visit) {
        constexpr Int FILTERS_IN_ANY_SUBSET = 3, SUBSETS = 6;
        const auto& gains = pricer_.gains(0);
        Int count = length(gains);
        Subset buffered;
        if (count <= FILTERS_IN_ANY_SUBSET) {
            for (Int bits = 0; bits < 1 << count; ++bits) {
                for (Int n = 0; n < count; ++n) buffered[gains[n].back] = bits >> n & 1;
                visit(buffered);
            }
            return;
        }
        visit(buffered);
        for (Int n = 0; n < count; ++n) {
            buffered[gains[n].back] = true;
            if ((count - 1 - n) % ceil_div(count, SUBSETS) == 0) visit(buffered);
        }
    }

    Candidates unbeaten(Int first, Int last, Edge& edge) {
        constexpr double TRIFLE = 0.001;  // of the cycles
        vector<Offer> offers = std::exchange(edge.offers, {});
        vector<const Offer*> by_size;
        for (const Offer& each : offers) by_size.push_back(&each);
        sort_by(by_size,
                [](const Offer* each) { return pair(each->price.sram_bytes, each->price.cycles); });
        vector<Merit>& kept = edge.merits;
        Candidates found;
        for (const Offer* offer : by_size) {
            const Price& price = offer->price;
            double busy = price.cycles + price.load_cycles -
                          max(price.idle_cycles, 0.0) * (1 - price.drag),
                   slack = TRIFLE * price.cycles;
            Merit own{price.sram_bytes,
                      price.apart_bytes,
                      price.techniques,
                      price.cycles,
                      price.cycles + price.ahead_cycles,
                      busy};
            bool is_beaten = std::any_of(kept.rbegin(), kept.rend(), [&](const Merit& other) {
                return other.hidden <= own.hidden + slack && other.opening <= own.opening + slack &&
                       other.busy <= own.busy + slack && other.sram_bytes <= own.sram_bytes &&
                       other.apart_bytes <= own.apart_bytes &&
                       !(other.techniques & ~own.techniques);
            });
            if (is_beaten) continue;
            kept.push_back(own);
            found.push_back(
                pricer_.candidate({first, last, tilings_[offer->tiling]}, offer->buffered, price));
        }
        sort_by(found, [](const Candidate& each) { return each.price.cycles; });
        found.shrink_to_fit(), kept.shrink_to_fit();  // these are most of a search's memory
        return found;
    }
};
