// When each load of weights or of a table is issued, and where the weights go.
//
// Loads are issued in the order of their use, each as soon as there is a hole in SRAM that stays
// free until its last use, and the DMA engine would take it without holding up a kernel. Double
// buffering and fetching many operators ahead are both just that rule, in little room and in much.
// A load that finds no hole in time goes to the room that the floorplan kept for it. Only a booked
// load starts beside a quiet cascade: another would take from that what it gained.
//
// A table can be loaded only once its slot is free, so tables have a queue of their own. Weights
// for a later step pass one that is not ready, if they will be in before it is needed.
//
// Positions count the program's kernels and CPU operators. A load at position p precedes step p.
#pragma once

#include <deque>

#include "../program/steps.hpp"

// SRAM that is in use from one position to another, inclusive.
struct Tenant {
    Int start, stop, first, last;
    auto operator<=>(const Tenant&) const = default;
};

struct Load {
    Span source;
    Int part;
    double cycles;
    Int earliest, first_use, last_use;
    Int offset;                      // its home: in SRAM, or for a table in the table memory
    optional<Tenant> room = {};      // the SRAM kept for its cascade's weights; none for a table
    optional<Int> booked_from = {};  // the position from which its home is kept for it
    Int buffer = TABLE_BUFFER;
    Int issued_at = 0;

    Tenant booked() const { return {offset, offset + source.length, *booked_from, last_use}; }
};

// What a step lets run beside it.
struct Leeway {
    double load_cycles;
    bool is_quiet;
};

class Holes {
public:
    Holes(vector<Tenant> feature_maps, const vector<Load>& loads, Int budget_bytes)
        : unborn_(std::move(feature_maps)), budget_bytes_(budget_bytes) {
        for (const Load& load : loads)
            if (load.booked_from) unborn_.push_back(load.booked());
        sort_by(unborn_, [](const Tenant& each) { return -each.first; });
    }

    // Takes account of the feature maps that appear before `load` is done with.
    void admit(const Load& load) {
        for (; !unborn_.empty() && unborn_.back().first <= load.last_use; unborn_.pop_back())
            add(unborn_.back());
        if (load.booked_from)
            tenants_.erase(std::lower_bound(tenants_.begin(), tenants_.end(), load.booked()));
        no_change_until_ = 0;
    }

    bool take(Load& load, Int position, bool is_alone, bool is_due) {
        auto offset = position >= no_change_until_ ? find(load, position, is_alone) : nullopt;
        if (!offset && !is_due) return false;
        load.offset = offset.value_or(load.offset);
        add({load.offset, load.offset + load.source.length, 0, load.last_use});
        return true;
    }

private:
    // The step before may still be running, so memory is free without a stall only a step later.
    static constexpr Int SETTLED = 2;
    vector<Tenant> unborn_, tenants_;  // the latter by address
    Int budget_bytes_, no_change_until_ = 0;

    void add(Tenant tenant) {
        tenants_.insert(std::upper_bound(tenants_.begin(), tenants_.end(), tenant), tenant);
    }

    optional<Int> find(const Load& load, Int position, bool is_alone) {
        std::erase_if(tenants_,
                      [&](const Tenant& each) { return each.last + SETTLED <= position; });
        Int size = load.source.length, home = load.offset, offset = 0;
        auto is_apart = [&](const Tenant& each) {
            return each.stop <= home || each.start >= home + size;
        };
        if (std::all_of(tenants_.begin(), tenants_.end(), is_apart)) return home;
        vector<Tenant> taken = tenants_;
        if (!is_alone)
            taken.insert(std::upper_bound(taken.begin(), taken.end(), *load.room), *load.room);
        for (const Tenant& each : taken) {
            if (offset + size <= each.start) break;
            offset = max(offset, each.stop);
        }
        if (offset + size <= budget_bytes_) return offset;
        no_change_until_ = NEVER;
        for (const Tenant& each : tenants_)
            no_change_until_ = min(no_change_until_, each.last + SETTLED);
        return nullopt;
    }
};

class LoadScheduler {
public:
    // The loads come in order of first use.
    LoadScheduler(const vector<Load>& loads, const vector<Leeway>& leeways,
                  vector<Tenant> feature_maps, Int budget_bytes)
        : leeways_(leeways),
          holes_(std::move(feature_maps), loads, budget_bytes),
          awaited_(leeways.size()) {
        for (const Load& load : loads) (load.room ? weights_ : tables_).push_back(load);
        for (const Leeway& each : leeways) spare_.push_back(spare_.back() + each.load_cycles);
        if (!weights_.empty()) holes_.admit(weights_.front());
    }

    // In the order in which they are issued, each with its `issued_at` and `offset`.
    vector<Load> run() {
        for (Int position = 0; !weights_.empty() || !tables_.empty(); ++position) {
            reached_ = done_ + (position ? leeways_[position - 1].load_cycles : 0);
            while (issues_a_table(position) || issues_weights(position)) continue;
            done_ = max(min(reached_, issued_), awaited_[position]);
        }
        return std::move(order_);
    }

private:
    const vector<Leeway>& leeways_;
    Holes holes_;
    std::deque<Load> weights_, tables_;
    vector<Load> order_;
    // All in cycles of loading:
    vector<double> spare_ = {0};  // that fit beside the steps before each position
    vector<double> awaited_;      // that must be done by each position
    double issued_ = 0, done_ = 0;
    double reached_ = 0;  // that can be done when the running step ends

    bool is_ready(const Load& load, Int position) const {
        Int running = position - 1;
        bool is_own = load.room && running >= load.room->first;
        bool is_welcome = is_own || running >= load.booked_from.value_or(NEVER) || !position ||
                          !leeways_[running].is_quiet;
        return position == load.first_use ||
               (position >= load.earliest && is_welcome && issued_ <= reached_);
    }

    bool issues_a_table(Int position) {
        if (tables_.empty() || !is_ready(tables_.front(), position)) return false;
        bool weights_are_due = !weights_.empty() && weights_.front().first_use == position;
        return !weights_are_due && issue(tables_, position);
    }

    bool issues_weights(Int position) {
        if (weights_.empty() || !is_ready(weights_.front(), position)) return false;
        Load& load = weights_.front();
        if (!tables_.empty() && tables_.front().first_use < load.first_use) {
            double spare = reached_ + spare_[tables_.front().first_use] - spare_[position];
            if (max(issued_, done_) + load.cycles + tables_.front().cycles > spare) return false;
        }
        // Later loads of the same cascade rely on their homes, so this one keeps out of them.
        bool is_alone = weights_.size() == 1 || weights_[1].room != load.room;
        if (!holes_.take(load, position, is_alone, position == load.first_use)) return false;
        issue(weights_, position);
        if (!weights_.empty()) holes_.admit(weights_.front());
        return true;
    }

    bool issue(std::deque<Load>& queue, Int position) {
        Load& load = order_.emplace_back(std::move(queue.front()));
        queue.pop_front();
        load.issued_at = position, awaited_[load.first_use] = issued_ += load.cycles;
        return true;
    }
};
