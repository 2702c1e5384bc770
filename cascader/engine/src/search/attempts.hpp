// A proposal at its addresses, and while that needs more than it should, others like it.
//
// Where placement needs more than the live bytes, the gap goes back to the cuts as a margin that
// the stages there must leave.
#pragma once

#include "solver.hpp"

struct Placed {
    double cycles;     // as estimated
    Int budget_bytes;  // that its loads may fill
    std::shared_ptr<Floorplan> floorplan;
};

class Attempts {
public:
    Attempts(Solver& solver, Proposal encoded, const Terms& terms)
        : solver_(solver), terms_(terms) {
        seen_.push_back(encoded.schedule());
        Int budget = encoded.sram_bytes();
        current_ = {std::move(encoded), budget, {vector<Int>(solver.problem.count()), {}}};
    }

    optional<Placed> next() {
        constexpr Int TRIES_PER_EFFORT = 5;
        if (is_over_) return nullopt;
        if (missed_ && (++tries_ > TRIES_PER_EFFORT * solver_.problem.effort || !take_a_remedy()))
            return nullopt;
        const auto& [proposal, budget, _] = current_;
        Schedule schedule = proposal.schedule();
        std::shared_ptr<Floorplan> floorplan;
        if (!proposal.bookings.empty() && !std::exchange(has_tried_bookings_, true)) {
            // Bookings say which loads are to run beside a cascade that they slow, so no others
            // may.
            Int own_bytes = 0;
            for (Int slot = 0; slot < length(schedule); ++slot) {
                schedule[slot].quiet = proposal.candidates[slot].price.drag > HEAVY_DRAG;
                own_bytes = max(own_bytes, proposal.candidates[slot].price.sram_bytes);
            }
            floorplan = solver_.floorplan(schedule, budget, terms_.forbidden, proposal.bookings);
            // If there are loads to give up, a smaller budget's proposal does that.
            is_over_ = floorplan->sram_bytes - budget <= max<Int>(budget - own_bytes, 0);
        } else {
            floorplan = solver_.floorplan(schedule, budget, terms_.forbidden);
            // In a long graph, a smaller budget's proposal is as good as any remedy, if there is
            // one.
            bool may_remedy =
                terms_.is_tight || solver_.problem.count() <= 48 * solver_.problem.effort;
            is_over_ = !floorplan->crowded_slot || schedule.empty() || !may_remedy;
            missed_ = floorplan;
        }
        return Placed{proposal.cycles, proposal.sram_bytes(), floorplan};
    }

private:
    struct Attempt {
        Proposal proposal;
        Int budget_bytes;
        Hindrances hindrances;
    };
    Solver& solver_;
    Terms terms_;
    Attempt current_;
    vector<Attempt> waiting_;
    vector<Schedule> seen_;
    std::shared_ptr<Floorplan> missed_;
    bool has_tried_bookings_ = false, is_over_ = false;
    Int tries_ = 0;

    bool take_a_remedy() {
        for (const auto& group : remedies()) {
            Int known = length(waiting_);
            for (Attempt each : group) {
                auto other = solver_.propose(each.budget_bytes, terms_, each.hindrances);
                if (!other || contains(seen_, other->schedule())) continue;
                seen_.push_back(other->schedule());
                each.proposal = std::move(*other), waiting_.push_back(std::move(each));
            }
            if (length(waiting_) > known) break;
        }
        missed_ = nullptr, has_tried_bookings_ = false, is_over_ = waiting_.empty();
        if (is_over_) return false;
        sort_by(waiting_, [](const Attempt& each) {
            return pair(-each.budget_bytes, -each.proposal.cycles);
        });
        current_ = std::move(waiting_.back()), waiting_.pop_back();
        current_.proposal = solver_.encoded(current_.proposal, terms_);
        current_.budget_bytes = max(current_.budget_bytes, current_.proposal.sram_bytes());
        return true;
    }

    // What to ask the cuts for after a miss. Later groups serve if earlier ones are refused.
    vector<vector<Attempt>> remedies() const {
        const auto& candidates = current_.proposal.candidates;
        Int budget = current_.budget_bytes, crowded = *missed_->crowded_slot,
            gap = missed_->sram_bytes - budget;
        auto with_less = [&](Int slot, Int size, Int more_bytes = 0) {
            Attempt other{{}, budget + more_bytes, current_.hindrances};
            const auto& [price, cascade, _] = candidates[slot];
            std::fill_n(&other.hindrances.margins[cascade.first], cascade.last + 1 - cascade.first,
                        budget - price.sram_bytes + size);
            return other;
        };
        vector<vector<Attempt>> groups(2);
        for (Int slot = max<Int>(crowded - 1, 0); slot < min(crowded + 2, length(candidates));
             ++slot)
            groups[0].push_back(with_less(slot, gap)),
                groups[1].push_back(with_less(slot, gap / 4));
        Attempt without{{}, budget, current_.hindrances};
        const Cascade& cascade = candidates[crowded].cascade;
        without.hindrances.barred.push_back(
            {cascade.first, cascade.last, cascade.tiling, cascade.buffered});
        groups.insert(
            groups.end(),
            {{without}, {with_less(crowded, gap, gap / 4)}, {with_less(crowded, gap, gap / 2)}});
        return groups;
    }
};
