// The best way to cut the stages into cascades, and to load their weights, within one budget.
//
// Memory is a maximum and cycles are a sum, so the best cuts are a shortest path over cut points,
// using only the candidates that fit. It is found from the last stage backwards, because that is
// how loads are planned: each as late as it can be.
//
// A path from a cut to the end carries a *debt*: the cycles of loading that must be done before the
// cut, if the path is never to wait. An earlier cascade pays it off with the cycles in which it
// leaves the bus idle. But loads keep their order and take their whole size from their start, so it
// must have room for all that is owed. What it has no room for starts after it, and is waited for.
//
// So of two paths with the same cycles and debt, the one that owes smaller loads is the better.
// Paths are graded by their largest, and none gives way to one of a coarser grade.
#pragma once

#include "../lowering/floorplan.hpp"
#include "pricer.hpp"

constexpr double HEAVY_DRAG = 0.25;  // from which it may be better that loads pass a cascade by

struct Terms {
    Int forbidden = 0;       // techniques
    double step_cycles = 0;  // a fine on every step, for the flash that its commands take
    Int paths = 8;           // that are kept to each cut
    bool is_tight = false;   // if so, loads give way where their true sizes exceed the samples'
    double caution = 0;  // the bytes that a cascade must leave, for each byte of its own weights
    Int rank = 0;  // so many best schedules are passed over, each by barring its slowest cascade
    FIELDS(forbidden, step_cycles, paths, is_tight, caution, rank)

    // If not, a load may run only beside the cascade just before it.
    bool looks_far() const { return !(forbidden & Technique::PREFETCH); }
};

// A schedule and its estimates.
struct Proposal {
    vector<Candidate> candidates;
    double cycles = 0;
    vector<Int> needs;  // the SRAM of each cascade, with the loads that run ahead beside it
    vector<Booking> bookings;
    FIELDS(candidates, cycles, needs)

    Int sram_bytes() const {
        return needs.empty() ? 0 : *std::max_element(needs.begin(), needs.end());
    }

    Schedule schedule() const {
        Schedule found;
        for (const Candidate& each : candidates) found.push_back(each.cascade);
        return found;
    }
};

class Cuts {
public:
    Cuts(Int stages, Int budget_bytes, const Terms& terms)
        : budget_bytes_(budget_bytes), terms_(terms), paths_(stages + 1) {
        owed_.push_back({0, 0});
        paths_[stages].push_back({});
    }

    // Whether a candidate that ends before this cut, and takes so long, could be on any best path.
    bool has_chance(Int stop, double cycles) const {
        return !paths_[stop].empty() && cycles + paths_[stop][0].cycles <= least_total_;
    }

    // For the cut that is next. `margin` are bytes that it must leave.
    void offer(const Candidate& candidate, Int margin = 0) {
        Int size = candidate.bytes_without(terms_.forbidden), spare = budget_bytes_ - size - margin;
        if (spare < 0) return;
        const Price& price = candidate.price;
        bool may_be_quiet = price.drag > HEAVY_DRAG && price.slices == 1;
        Int grade = grade_of(candidate);
        for (const Path& rest : paths_[candidate.cascade.last + 1]) {
            double least = price.cycles + rest.cycles;
            if (least > least_total_) return;
            if (is_beaten(least, least + price.ahead_cycles, grade)) return;
            if (may_be_quiet) keep(before(candidate, size, rest, spare, true), grade);
            if (!may_be_quiet || rest.debt)
                keep(price.slices > 1 ? before_slices(candidate, size, rest, spare)
                                      : before(candidate, size, rest, spare, false),
                     grade);
        }
    }

    // Ends the offers for one cut.
    void settle(Int cut) {
        for (Int grade = 0; grade < GRADES; ++grade) {
            auto& found = found_[grade];
            std::erase_if(found, [&](const Path& each) {
                return each.cycles > least_total_ ||
                       (grade && is_beaten(each.cycles, each.total(), grade - 1));
            });
            thin_out(found);
            for (const Path& each : found) paths_[cut].push_back(with_loads_owed(each));
        }
        sort_by(paths_[cut], [](const Path& each) { return each.cycles; });
        for (auto& each : found_) each.clear();
        least_total_ = ENDLESS;
    }

    // Those that start at a cut, and are on any of its paths.
    vector<const Candidate*> survivors(Int cut) const {
        vector<const Candidate*> found;
        for (const Path& each : paths_[cut])
            if (!contains(found, each.candidate)) found.push_back(each.candidate);
        return found;
    }

    optional<Proposal> best() const {
        if (paths_[0].empty()) return nullopt;
        return traced(*std::min_element(paths_[0].begin(), paths_[0].end(),
                                        [](auto& a, auto& b) { return a.total() < b.total(); }));
    }

    // For passes that are settled, each of one slice. Also gives the pass in which each load
    // starts.
    static pair<Proposal, vector<Int>> paced(const vector<Candidate>& passes, Int budget_bytes,
                                             const Terms& terms) {
        Cuts cuts(length(passes), budget_bytes, terms);
        vector<Int> starts;  // of the loads from the last backwards
        for (Int number = length(passes); number--;) {
            const Candidate& each = passes[number];
            const Path& rest = cuts.paths_[number + 1][0];
            Int size = each.price.sram_bytes;
            Path path = cuts.before(each, size, rest, budget_bytes - size, each.cascade.quiet);
            Int held = 0;
            while (cuts.owed(rest, held).size < path.need - size) ++held;
            std::fill(starts.end() - held, starts.end(), number);
            starts.resize(starts.size() + each.loads.size(), number);
            cuts.paths_[number].push_back(cuts.with_loads_owed(path));
        }
        std::reverse(starts.begin(), starts.end());
        return {cuts.traced(cuts.paths_[0][0]), starts};
    }

private:
    static constexpr double NEGLIGIBLE_CYCLES = 0.5;
    static constexpr Int GRADES = 3;
    struct Path {
        double cycles = 0, debt = 0;
        Int need = 0;
        const Candidate* candidate = nullptr;
        const Path* rest = nullptr;
        bool is_doubled = false;  // a slice loads while another is used
        bool is_quiet = false;    // only its own loads run beside it
        Int grade = 0;
        Range owed = {0, 1};  // in `owed_`

        double total() const { return cycles + debt; }
    };
    Int budget_bytes_;
    Terms terms_;
    vector<vector<Path>> paths_;
    // From the fastest if its debt costs nothing, to the fastest if all of it is waited for.
    array<vector<Path>, GRADES> found_;
    double least_total_ = ENDLESS;  // no path with more cycles than this can gain
    vector<Copy> owed_;  // for each path, running totals from 0 over its loads, the soonest first

    Int grade_of(const Candidate& candidate) const {
        Int largest = 0;
        for (Copy load : candidate.loads) largest = max(largest, load.size);
        return (largest * 16 > budget_bytes_) + (largest * 4 > budget_bytes_);
    }

    // By a path of this grade or a finer one.
    bool is_beaten(double cycles, double total, Int grade) const {
        for (; grade >= 0; --grade) {
            auto rival = std::find_if(found_[grade].rbegin(), found_[grade].rend(),
                                      [&](const Path& each) { return each.cycles <= cycles; });
            if (rival != found_[grade].rend() && rival->total() + NEGLIGIBLE_CYCLES < total)
                return true;
        }
        return false;
    }

    void keep(Path path, Int own_grade) {
        if (path.cycles > least_total_) return;
        bool owes_later_loads = path.debt > path.candidate->price.load_cycles;
        path.grade = max(own_grade, owes_later_loads ? path.rest->grade : 0);
        if (path.grade && is_beaten(path.cycles, path.total(), path.grade - 1)) return;
        auto& found = found_[path.grade];
        auto rank = [](const Path& each) { return std::tuple(each.cycles, each.debt, each.need); };
        auto at = found.begin();
        while (at != found.end() && rank(*at) <= rank(path)) ++at;
        if (at != found.begin() && (at - 1)->total() - NEGLIGIBLE_CYCLES <= path.total()) return;
        auto end = at;
        while (end != found.end() && path.total() - NEGLIGIBLE_CYCLES <= end->total()) ++end;
        found.insert(found.erase(at, end), path);
        least_total_ = min(least_total_, path.total());
    }

    // Of too many paths, those go whose place a neighbour can take at the least loss.
    void thin_out(vector<Path>& found) const {
        while (length(found) > max<Int>(terms_.paths, 2)) {
            auto loss = [&](Int n) {
                return min(found[n + 1].cycles - found[n].cycles,
                           found[n - 1].total() - found[n].total());
            };
            Int least = 1;
            for (Int n = 2; n + 1 < length(found); ++n)
                if (loss(n) < loss(least)) least = n;
            found.erase(found.begin() + least);
        }
    }

    const Copy& owed(const Path& path, Int count) const { return owed_[path.owed.start + count]; }

    // How many loads a debt reaches into.
    Int loads_in(const Path& path, double debt) const {
        Int count = 0;
        while (count + 1 < path.owed.size() && owed(path, count).cycles < debt) ++count;
        return count;
    }

    // The part of a debt for whose loads there is room, and their bytes.
    Copy with_room(const Path& rest, double debt, Int spare) const {
        Int count = loads_in(rest, debt);
        if (owed(rest, count).size <= spare) return {owed(rest, count).size, debt};
        while (count && owed(rest, count).size > spare) --count;
        return owed(rest, count);
    }

    static double restart_cycles(const Path& rest) {
        return rest.candidate ? rest.candidate->price.restart_cycles : 0;
    }

    Path before(const Candidate& candidate, Int size, const Path& rest, Int spare,
                bool is_quiet) const {
        const Price& price = candidate.price;
        double idle = is_quiet ? min(price.idle_cycles, price.load_cycles - price.ahead_cycles)
                               : price.idle_cycles;
        double cycles = price.cycles + rest.cycles +
                        terms_.step_cycles * (price.steps + length(candidate.loads));
        Copy carried{0, 0};
        if (rest.debt) {
            if (idle >= 0)
                carried =
                    with_room(rest, terms_.looks_far() ? rest.debt : min(rest.debt, idle), spare);
            double paid = carried.cycles;
            if (paid && price.drag > HEAVY_DRAG) {
                // A load cannot pause, so beside a cascade that needs the bus it runs to its end or
                // not at all.
                Int count = loads_in(rest, paid);
                Copy fewer = owed(rest, count - 1), more = owed(rest, count);
                bool stops_short = (more.cycles - paid) * price.drag > paid - fewer.cycles;
                carried = stops_short ? fewer : more, paid = min(paid, carried.cycles);
            }
            cycles += rest.debt - paid + (carried.cycles ? 0 : restart_cycles(rest));
        }
        double debt = carried.cycles + price.load_cycles,
               left = max(debt - max(idle, 0.0), price.ahead_cycles);
        return {cycles + max(debt - left, 0.0) * price.drag,
                left,
                size + carried.size,
                &candidate,
                &rest,
                false,
                is_quiet};
    }

    Path before_slices(const Candidate& candidate, Int size, const Path& rest, Int spare) const {
        const Price& price = candidate.price;
        auto [one_size, one] = candidate.loads[0];
        Int count = price.slices;
        double idle = price.idle_cycles / count;  // beside one slice
        double cycles = price.cycles + rest.cycles + terms_.step_cycles * (price.steps + count);
        if (idle < 0) return {cycles + rest.debt + (count - 1) * one, one, size, &candidate, &rest};
        auto [held, debt] =
            with_room(rest, terms_.looks_far() ? rest.debt : min(rest.debt, idle), spare);
        cycles += rest.debt - debt + (rest.debt && !debt ? restart_cycles(rest) : 0);
        if (spare < one_size) {  // each slice is loaded only when the one before has been used
            double paid = min(debt, idle);
            cycles += debt - paid + paid * price.drag + (count - 1) * (one + price.restart_cycles);
            return {cycles, one, size + held, &candidate, &rest};
        }
        if (double early = debt - idle;
            early > 0) {  // this must have room beside the last two slices
            double late = early - with_room(rest, early, spare - one_size).cycles;
            cycles += late, debt -= late;
        }
        // What is owed as the first slice ends, if there is room for it.
        double due = max(debt + (count - 1) * (one - idle), one);
        Int own = min(
                {Int(ceiling(due / one)), count - 1, terms_.looks_far() ? spare / one_size : 1}),
            later = 0;
        double owing = min(due, own * one);
        if (own == count - 1 && due > owing) {
            Copy more = with_room(rest, min(due - owing, rest.debt), spare - own * one_size);
            owing += more.cycles, later = more.size;
        }
        double left = max(owing - idle, 0.0), waited = due - owing;
        cycles += waited + max(debt + (count - 1) * one - left - waited, 0.0) * price.drag;
        return {cycles,     left + one, size + max(held, own * one_size + later),
                &candidate, &rest,      true};
    }

    Path with_loads_owed(Path path) {
        if (!path.debt) return path;
        path.owed.start = length(owed_);
        Copy sum{0, 0};
        owed_.push_back(sum);
        for (Int slice = 0; slice < path.candidate->price.slices && sum.cycles < path.debt; ++slice)
            for (Copy load : path.candidate->loads)
                owed_.push_back(sum = {sum.size + load.size, sum.cycles + load.cycles});
        for (Int count = 1, most = loads_in(*path.rest, path.debt - sum.cycles); count <= most;
             ++count) {
            Copy later = owed(*path.rest, count);
            owed_.push_back({sum.size + later.size, sum.cycles + later.cycles});
        }
        path.owed.stop = length(owed_), path.debt = min(path.debt, owed_.back().cycles);
        return path;
    }

    Proposal traced(const Path& first) const {
        Proposal proposal{.cycles = first.total()};
        for (const Path* path = &first; path->candidate; path = path->rest) {
            Candidate& own = proposal.candidates.emplace_back(*path->candidate);
            own.price.sram_bytes = own.bytes_without(terms_.forbidden);
            own.cascade.copies = 1 + path->is_doubled, own.cascade.quiet = path->is_quiet;
            proposal.needs.push_back(path->need);
        }
        return proposal;
    }
};
