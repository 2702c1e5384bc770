// Addresses for buffers with known lifetimes, some of which may overlap.
//
// Largest first at the lowest address usually reaches the live-bytes bound. It fails where outputs
// lie over their inputs, since each such pair must shift one way or the other, and where loads that
// run ahead fill the memory. Backtracking is for the one, and stacking and eviction for the other.
#pragma once

#include "backtracking.hpp"
#include "eviction.hpp"

struct Placement {
    vector<Int> offsets;
    Int height;
    optional<Int> crowded_slot;  // if `height` is above the target, where room ran out
    FIELDS(offsets, height, crowded_slot)
};

inline vector<Int> packed(Stacker& stacker, const vector<Claim>& claims, Int target_bytes,
                          Int effort) {
    const Pile::Order& order = stacker.best(effort);
    vector<Int> offsets = stacker.pile().offsets(order);
    Int height = height_of(claims, offsets);
    if (height <= target_bytes) return offsets;
    auto lower = Eviction(stacker.pile(), order).lowered(target_bytes, height, effort);
    return lower ? stacker.pile().offsets(*lower) : offsets;
}

// Offsets that stay within `target_bytes` if that can be found, and else as low as can be.
inline Placement place(const vector<Claim>& claims, Int target_bytes, Int effort) {
    constexpr int BISECTIONS = 5;
    Placer placer(claims);
    vector<Int> live = live_bytes(claims);
    auto fullest = std::max_element(live.begin(), live.end());
    Placement best{{}, NEVER, fullest - live.begin()};
    auto offer = [&](vector<Int> offsets) {
        if (Int height = height_of(claims, offsets); height < best.height)
            best.offsets = std::move(offsets), best.height = height;
    };
    offer(placer.largest_first());
    Int low = max(*fullest, target_bytes) / ALIGNMENT * ALIGNMENT, goal = low;
    for (int attempt = 0; attempt <= BISECTIONS && best.height > low; ++attempt) {
        if (auto found = placer.within(goal)) {
            offer(std::move(*found));
        } else {
            low = goal + ALIGNMENT;
            if (!attempt && *fullest <= target_bytes) best.crowded_slot = placer.furthest_slot;
            if (!attempt) {
                Stacker stacker(claims, goal);
                offer(packed(stacker, claims, goal, effort));
            }
        }
        // A miss is usually a near one, so look close to the bound first.
        goal = low + round_up(floor_div(best.height - low, 8), ALIGNMENT);
    }
    if (best.height <= target_bytes) best.crowded_slot = nullopt;
    return best;
}

// For claims that end in so many loads that run ahead, which are too many and too tight to
// backtrack over.
inline Placement place_with_loads(const vector<Claim>& claims, Int loads, Int target_bytes,
                                  Int effort) {
    vector<Int> offsets = Placer(claims).largest_first();
    if (height_of(claims, offsets) > target_bytes) {
        Stacker stacker(claims, target_bytes);
        vector<Claim> maps(claims.begin(), claims.end() - loads);
        if (auto model = Placer(maps).within(target_bytes)) stacker.follow(maps, *model);
        offsets = packed(stacker, claims, target_bytes, effort);
    }
    return {offsets, height_of(claims, offsets), nullopt};
}
