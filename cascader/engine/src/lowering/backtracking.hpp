// Addresses for buffers in order of size, or of birth with backtracking.
#pragma once

#include <unordered_set>

#include "claims.hpp"

class Placer {
public:
    explicit Placer(const vector<Claim>& claims)
        : claims_(claims),
          is_source_(claims.size()),
          elders_(claims.size()),
          neighbours_(claims.size()) {
        for (Int index = 0; index < length(claims); ++index) {
            if (claims[index].sharing) is_source_.at(claims[index].sharing->source) = true;
            if (claims[index].size) by_birth_.push_back(index);
        }
        // A model's input is born in the first slot, but before what lies over it.
        sort_by(by_birth_, [&](Int index) {
            const Claim& own = claims[index];
            return std::tuple(own.first, is_local(index), own.sharing && own.first == 0, -own.size);
        });
        vector<Int> alive;
        for (Int index : by_birth_) {
            std::erase_if(alive,
                          [&](Int other) { return claims[other].last < claims[index].first; });
            if (claims[index].sharing) sharers_[claims[index].first].push_back(index);
            elders_[index] = neighbours_[index] = alive;
            for (Int other : alive) neighbours_[other].push_back(index);
            alive.push_back(index);
        }
    }

    // Each at the lowest address that is open to it.
    vector<Int> largest_first() {
        vector<Int> order = by_birth_, placed;
        offsets_.assign(claims_.size(), 0);
        for (Int index : order) offsets_[index] = -1;
        sort_by(order, [&](Int index) { return -claims_[index].size; });
        for (Int index : order) {
            placed = neighbours_[index];
            std::erase_if(placed, [&](Int other) { return offsets_[other] < 0; });
            offsets_[index] = gaps(index, placed, NEVER)[0].start;
        }
        return offsets_;
    }

    // Tries each at the ends of the gaps that are open to it.
    optional<vector<Int>> within(Int height) {
        constexpr Int TRIES_PER_CLAIM = 24;
        offsets_.assign(claims_.size(), 0);
        std::unordered_set<Key, KeyHash> dead_ends;
        vector<vector<Int>> stack;
        furthest_slot = 0;
        for (Int tries = 0; tries <= TRIES_PER_CLAIM * length(by_birth_); ++tries) {
            if (stack.size() == by_birth_.size()) return offsets_;
            Int index = by_birth_[stack.size()];
            furthest_slot = max(furthest_slot, claims_[index].first);
            Key state = {index};  // what lies ahead depends only on where the living buffers are
            for (Int elder : elders_[index]) state.push_back(offsets_[elder]);
            stack.push_back(dead_ends.insert(std::move(state)).second ? choices(index, height)
                                                                      : vector<Int>());
            while (!stack.empty() && stack.back().empty()) stack.pop_back();
            if (stack.empty()) break;
            offsets_[by_birth_[stack.size() - 1]] = stack.back().back();
            stack.back().pop_back();
        }
        return nullopt;
    }

    Int furthest_slot = 0;  // that the last search reached

private:
    const vector<Claim>& claims_;
    vector<char> is_source_;
    vector<Int> by_birth_, offsets_;
    vector<vector<Int>> elders_;  // alive when each is born
    vector<vector<Int>> neighbours_;
    std::map<Int, vector<Int>> sharers_;  // by their first slot
    vector<Range> barred_, gaps_;

    bool is_local(Int index) const {
        return claims_[index].first == claims_[index].last && !claims_[index].sharing &&
               !is_source_[index];
    }

    // The offsets worth trying, best last.
    vector<Int> choices(Int index, Int height) {
        const auto& open = gaps(index, elders_[index], height);
        if (open.empty()) return {};
        if (is_local(index))  // it leaves no trace in later slots, so the best fit will do
            return {std::min_element(open.begin(), open.end(), [](Range a, Range b) {
                        return a.size() < b.size();
                    })->start};
        vector<Int> ends;
        const Sharing* tenant = one_of_several_tenants(index);
        for (auto [low, high] : open) {
            ends.insert(ends.end(), {low, high});
            if (!tenant) continue;
            for (Int end :
                 {low + tenant->below_bytes.value_or(0), high - tenant->above_bytes.value_or(0)})
                if (low <= end && end <= high) ends.push_back(end);
        }
        Int top = height - claims_[index].size;
        sort_by(ends, [&](Int end) { return pair(-min(end, top - end), -end); });
        ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
        return ends;
    }

    // Of several sources that die together, each needs its own room for its tenant.
    const Sharing* one_of_several_tenants(Int source) {
        const Sharing* own = nullptr;
        bool has_others = false;
        for (Int tenant : sharers_[claims_[source].last])
            if (const Sharing& sharing = *claims_[tenant].sharing; sharing.source == source)
                own = &sharing;
            else
                has_others = true;
        return has_others ? own : nullptr;
    }

    // The lowest and highest offset of each run of offsets that a buffer may take.
    const vector<Range>& gaps(Int index, const vector<Int>& others, Int height) {
        const Claim& ours = claims_[index];
        barred_.clear(), gaps_.clear();
        for (Int other : others) {
            const Claim& theirs = claims_[other];
            if (theirs.sharing && theirs.sharing->source == index)
                bar_overlap(offsets_[other], -1, theirs.size, ours.size,
                            narrowed(other, index, others));
            else if (ours.sharing && ours.sharing->source == other)
                bar_overlap(offsets_[other], 1, ours.size, theirs.size,
                            narrowed(index, index, others));
            else
                barred_.push_back({offsets_[other] - ours.size, offsets_[other] + theirs.size});
        }
        std::sort(barred_.begin(), barred_.end(),
                  [](Range a, Range b) { return a.fields() < b.fields(); });
        Int start = 0, top = height - ours.size;
        for (auto [low, high] : barred_) {
            if (start <= low && start <= top) gaps_.push_back({start, min(low, top)});
            start = max(start, high);
        }
        if (start <= top) gaps_.push_back({start, top});
        return gaps_;
    }

    // Open intervals of distances at which a tenant may not start, or with sign -1 its source.
    void bar_overlap(Int at, Int sign, Int size, Int source_size, const Sharing& sharing) {
        auto bar = [&](Int low, Int high) {
            if (low < high)
                barred_.push_back(sign > 0 ? Range{at + low, at + high}
                                           : Range{at - high, at - low});
        };
        if (sharing.in_place) return bar(-size, 0), bar(0, source_size);
        Int below = min(sharing.below_bytes.value_or(size), size),
            above = min(sharing.above_bytes.value_or(size), size);
        bar(-below, source_size + above - size);
    }

    // The tenant's sharing, less any side that those born with it have ruled out.
    Sharing narrowed(Int tenant, Int moving, const vector<Int>& placed) {
        Sharing sharing = *claims_[tenant].sharing;
        for (Int sibling : sharers_[claims_[tenant].first]) {
            if (sibling == tenant || !contains(placed, sibling)) continue;
            const Sharing& its = *claims_[sibling].sharing;
            if (its.source == moving) {  // two would take sides at once
                sharing.above_bytes = nullopt;
            } else if (contains(placed, its.source)) {
                Int size = claims_[sibling].size, source_size = claims_[its.source].size;
                Int distance = offsets_[sibling] - offsets_[its.source];
                if (!may_run_down(distance, size, source_size, its.below_bytes))
                    sharing.below_bytes = nullopt;
                if (!may_run_down(source_size - size - distance, size, source_size,
                                  its.above_bytes))
                    sharing.above_bytes = nullopt;
            }
        }
        return sharing;
    }
};
