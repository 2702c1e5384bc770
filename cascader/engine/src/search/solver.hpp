// The schedule that promises most in one budget, for one arrangement of one graph.
//
// No answer depends on earlier questions.
#pragma once

#include "cuts.hpp"
#include "refinement.hpp"

// What the cuts must keep to, after a placement has missed.
struct Hindrances {
    vector<Int> margins;  // the bytes that each stage must leave
    vector<Cascade> barred;
};

class Solver {
public:
    const Problem problem;
    Runs runs;

    explicit Solver(Problem its_problem)
        : problem(std::move(its_problem)),
          runs(problem),
          catalogue_(problem),
          refinement_(problem) {}

    // Searches with other terms often arrive at the same one.
    std::shared_ptr<Floorplan> floorplan(const Schedule& schedule, Int budget_bytes, Int forbidden,
                                         const vector<Booking>& bookings = {}) {
        forbidden &= Technique::OVERLAP | Technique::IN_PLACE | Technique::PREFETCH;
        Key key = key_of(schedule);
        key.insert(key.end(), {budget_bytes, forbidden});
        for (const Booking& each : bookings) key.push_back(each.first);
        return floorplans_.at(key, [&] {
            return std::make_shared<Floorplan>(runs, schedule, budget_bytes, forbidden, bookings);
        });
    }

    // Of any schedule, before placement.
    Int least_bytes(Int forbidden) {
        // The lower the peak, the more stages are large enough to matter.
        for (Int budget = NEVER;;) {
            vector<Int> peaks(problem.count() + 1, NEVER);
            peaks.back() = 0;
            for (Int first = problem.count(); first--;)
                for_each_run(
                    first, budget / 2, forbidden, [&](Int stop, const Candidates& candidates) {
                        if (peaks[stop] >= peaks[first]) return;
                        for (const Candidate& each : candidates)
                            if (!(each.price.techniques & forbidden))
                                peaks[first] = min(peaks[first],
                                                   max(peaks[stop], each.bytes_without(forbidden)));
                    });
            if (peaks[0] >= budget) return budget;
            budget = peaks[0];
        }
    }

    optional<Proposal> propose(Int budget_bytes, const Terms& terms, Hindrances hindrances = {}) {
        optional<Proposal> best = refined(budget_bytes, terms, hindrances);
        for (Int rank = 0; rank < terms.rank && best && !best->candidates.empty(); ++rank) {
            auto& all = best->candidates;
            const Cascade& slowest = std::max_element(all.begin(), all.end(), [](auto& a, auto& b) {
                                         return a.price.cycles < b.price.cycles;
                                     })->cascade;
            hindrances.barred.push_back(
                {slowest.first, slowest.last, slowest.tiling, slowest.buffered});
            if (auto next = refined(budget_bytes, terms, hindrances)) best = std::move(next);
        }
        return best;
    }

    // The same cascades and nearly the same loads, with the true sizes of their weights.
    Proposal encoded(const Proposal& proposal, const Terms& terms) {
        constexpr double SAMPLING_ERROR = 0.04, WORTHWHILE_GAIN = 0.001;
        vector<Candidate> passes;
        vector<Int> owners;
        Int budget = 0, promised = proposal.sram_bytes();
        for (Int slot = 0; slot < length(proposal.candidates); ++slot) {
            Int ahead = proposal.needs[slot] - proposal.candidates[slot].price.sram_bytes;
            for (Candidate& each : passes_of(proposal.candidates[slot])) {
                budget =
                    max(budget, each.price.sram_bytes + Int(ceiling(ahead * (1 + SAMPLING_ERROR))) +
                                    2 * ALIGNMENT * (ahead > 0));
                promised = max(promised, each.price.sram_bytes);
                passes.push_back(std::move(each)), owners.push_back(slot);
            }
        }
        auto [exact, starts] = Cuts::paced(passes, budget, terms);
        if (exact.sram_bytes() > promised)
            if (auto within = Cuts::paced(passes, promised, terms);
                terms.is_tight || within.first.cycles <= exact.cycles * (1 + WORTHWHILE_GAIN))
                std::tie(exact, starts) = std::move(within);
        Proposal found{proposal.candidates, exact.cycles, vector<Int>(proposal.needs.size()),
                       bookings_for(passes, starts)};
        vector<Int> needs;
        for (const Candidate& each : passes) needs.push_back(each.price.sram_bytes);
        for (const Booking& each : found.bookings)
            for (Int pass = each.first; pass < each.last; ++pass) needs[pass] += each.size;
        for (Int pass = 0; pass < length(passes); ++pass)
            found.needs[owners[pass]] = max(found.needs[owners[pass]], needs[pass]);
        return found;
    }

private:
    Catalogue catalogue_;
    Refinement refinement_;
    Memo<std::shared_ptr<Floorplan>> floorplans_;

    using Shortlist = vector<vector<const Candidate*>>;  // by first stage

    struct Question {
        Int budget_bytes;
        const Terms& terms;
        const Hindrances& hindrances;

        void offer(Cuts& cuts, const Candidate& candidate) const {
            const auto& [price, cascade, _] = candidate;
            if (price.sram_bytes > budget_bytes || price.techniques & terms.forbidden) return;
            if (terms.caution &&
                candidate.bytes_without(terms.forbidden) + terms.caution * price.load_bytes >
                    budget_bytes)
                return;
            if (contains(hindrances.barred, cascade)) return;
            const auto& margins = hindrances.margins;
            cuts.offer(candidate, margins.empty() ? 0
                                                  : *std::max_element(&margins[cascade.first],
                                                                      &margins[cascade.last] + 1));
        }
    };

    optional<Proposal> refined(Int budget_bytes, const Terms& terms, const Hindrances& hindrances) {
        constexpr int REFINEMENTS = 2;
        Question question{budget_bytes, terms, hindrances};
        Shortlist shortlist(problem.count());
        optional<Proposal> best = among_all(question, budget_bytes, shortlist);
        // Cascades that are otherwise of no use in this budget may be all that fits it.
        if (!best) best = among_all(question, budget_bytes / 2, shortlist);
        vector<const Candidates*> added;
        for (int round = 0; best && round < REFINEMENTS; ++round) {
            Int known = length(added);
            for (const Candidate& each : best->candidates) {
                const Candidates& near = refinement_.near(each.cascade);
                if (near.empty() || contains(added, &near)) continue;
                added.push_back(&near);
                for (const Candidate& other : near)
                    shortlist[other.cascade.first].push_back(&other);
            }
            auto better = length(added) > known ? among(question, shortlist) : nullopt;
            if (!better || better->cycles >= best->cycles) break;
            best = std::move(better);
        }
        return best;
    }

    // Those that are of use in a budget of `scope_bytes`, with the cut at which they end.
    template <class Visit>
    void for_each_run(Int first, Int scope_bytes, Int forbidden, Visit visit) {
        visit(first + 1, catalogue_.whole[first]);
        if (!(forbidden & Technique::STRIPES))
            catalogue_.for_each_striped(first, scope_bytes, forbidden, visit);
    }

    // Also lists those that came near.
    optional<Proposal> among_all(const Question& question, Int scope_bytes, Shortlist& shortlist) {
        Cuts cuts(problem.count(), question.budget_bytes, question.terms);
        for (Int first = problem.count(); first--;) {
            heed_signals();
            if (problem.cut_bytes[first] > question.budget_bytes) continue;
            for_each_run(
                first, scope_bytes, question.terms.forbidden,
                [&](Int stop, const Candidates& candidates) {
                    for (auto each = candidates.begin();
                         each != candidates.end() && cuts.has_chance(stop, each->price.cycles);
                         ++each)
                        question.offer(cuts, *each);
                });
            cuts.settle(first);
            shortlist[first] = cuts.survivors(first);
        }
        return cuts.best();
    }

    optional<Proposal> among(const Question& question, const Shortlist& shortlist) const {
        Cuts cuts(problem.count(), question.budget_bytes, question.terms);
        for (Int first = problem.count(); first--; cuts.settle(first))
            for (const Candidate* each : shortlist[first]) question.offer(cuts, *each);
        return cuts.best();
    }

    // One for each slice, with the true sizes of its weights in place of those of samples.
    vector<Candidate> passes_of(const Candidate& candidate) {
        const auto& [price, cascade, _] = candidate;
        Int count = count_passes(problem, cascade);
        Candidate share = candidate;
        share.price.cycles /= count, share.price.steps /= count, share.price.slices = 1;
        if (price.idle_cycles > 0) share.price.idle_cycles /= count;
        vector<Candidate> passes(count, share);
        for (Int pass = 0; pass < count && !cascade.buffered.empty(); ++pass) {
            auto& [own, its_cascade, loads] = passes[pass];
            Copy all{0, 0};
            loads.clear();
            for (Int index : cascade.buffered) {
                const StageWork& work = runs.of(cascade.stretch())->work(index, true);
                loads.push_back(copy_of(problem.device, work.slices
                                                            ? work.slices->at(pass).home.size
                                                            : work.buffer_bytes));
                all = {all.size + loads.back().size, all.cycles + loads.back().cycles};
            }
            if (count > 1) loads = {all};
            own.sram_bytes = own.apart_bytes = price.sram_bytes - price.load_bytes + all.size;
            own.ahead_cycles = all.cycles * price.ahead_cycles * price.slices / price.load_cycles;
            own.load_bytes = all.size, own.load_cycles = all.cycles;
        }
        return passes;
    }

    // None if every load starts in the pass that uses it.
    //
    // The cuts wait for loads as early as there is room. Here each starts only once the bus could
    // have come to it, which takes as long and holds much less.
    static vector<Booking> bookings_for(const vector<Candidate>& passes,
                                        const vector<Int>& earliest) {
        constexpr double HOPE = 1.1,
                         LEAST_CYCLES = 100;  // so that none is late if the bus is quicker
        vector<Booking> bookings;
        vector<double> before = {0};  // the cycles of all loads before each
        for (Int pass = 0; pass < length(passes); ++pass) {
            const auto& [_, cascade, loads] = passes[pass];
            for (Int n = 0; n < length(loads); ++n) {
                bookings.push_back(
                    {loads.size() == 1 ? cascade.buffered : vector{cascade.buffered[n]},
                     loads[n].size, pass, pass});
                before.push_back(before.back() + loads[n].cycles);
            }
        }
        double done = 0;
        bool runs_ahead = false;
        for (Int pass = 0, used = 0, started = 0; pass < length(passes); ++pass) {
            const auto& [price, _, loads] = passes[pass];
            done = max(done, before[used] + price.ahead_cycles) +
                   max(price.idle_cycles, 0.0) * HOPE + LEAST_CYCLES;
            used += length(loads), done = max(done, before[used]);
            for (; started < length(bookings) &&
                   (started < used || (earliest[started] <= pass && before[started] < done));
                 ++started)
                bookings[started].first = pass, runs_ahead |= started >= used;
            done = min(done, before[started]);
        }
        return runs_ahead ? bookings : vector<Booking>();
    }
};
