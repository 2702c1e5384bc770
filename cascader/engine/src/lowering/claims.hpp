// What buffers ask of a memory.
#pragma once

#include <map>

#include "../schedule/overlap.hpp"

// How a buffer may lie over an older one, `source`, which dies as this one is filled.
//
// A cascade runs one way, so all buffers that are born together must take the same side.
struct Sharing {
    Int source;
    optional<Int> below_bytes = {};  // if it starts at least this far below the source's start
    optional<Int> above_bytes = {};  // if it ends at least this far above the source's end
    bool in_place = false;           // if it starts exactly where the source does
    FIELDS(source, below_bytes, above_bytes, in_place)
};

struct Claim {
    Int size;
    Int first, last;  // slots of time, inclusive
    optional<Sharing> sharing = {};
    FIELDS(size, first, last, sharing)
};

inline vector<Int> indices(Int count) {
    vector<Int> all(count);
    std::iota(all.begin(), all.end(), 0);
    return all;
}

// The least memory that each slot needs, with every permitted overlap used in full.
inline vector<Int> live_bytes(const vector<Claim>& claims) {
    Int slots = 1;
    vector<const Claim*> tenants;
    for (const Claim& each : claims) slots = max(slots, each.last + 1);
    vector<Int> live(slots + 1);
    for (const Claim& each : claims) {
        live.at(each.first) += each.size, live[each.last + 1] -= each.size;
        if (each.sharing) tenants.push_back(&each);
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    live.pop_back();
    sort_by(tenants, [](const Claim* each) { return each->last; });
    std::map<pair<Int, Int>, Saving> savings;
    for (const Claim* each : tenants) {
        auto& [source, below, above, in_place] = *each->sharing;
        Saving& saving =
            savings.try_emplace({each->first, source}, claims.at(source).size).first->second;
        saving.add(each->size, in_place ? 0 : min(below.value_or(NEVER), above.value_or(NEVER)));
    }
    for (auto& [place, saving] : savings) live[place.first] -= saving.bytes();
    return live;
}

inline Int height_of(const vector<Claim>& claims, const vector<Int>& offsets) {
    Int height = 0;
    for (Int n = 0; n < length(claims); ++n) height = max(height, offsets[n] + claims[n].size);
    return height;
}

// With a tenant that starts `distance` after its source. Mirrored, the same holds for up.
inline bool may_run_down(Int distance, Int size, Int source_size, optional<Int> lead_bytes) {
    return distance <= -size || distance >= source_size || (lead_bytes && distance <= -*lead_bytes);
}
