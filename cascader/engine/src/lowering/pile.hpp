// Buffers that are dropped into a memory one at a time, always one that would come to rest lowest.
#pragma once

#include <cstring>

#include "claims.hpp"

// A body is a buffer, with those that are written in its place.
class Pile {
public:
    struct Neighbour {
        Int body;
        array<Int, 2>
            gaps;      // how far above our start it must start if it falls later, by direction
        Int fork = 0;  // whose direction that is
    };
    struct Body {
        Int size, first, last;
        vector<std::int32_t> neighbours = {};  // that are alive beside it, and must lie clear of it
        vector<Neighbour> sharers = {};        // and those that may overlap it
        array<double, 2> waits =
            {};  // by which it is held back, so that what it overlaps falls first
        Int fork = 0;
    };
    // One way to drop them.
    struct Order {
        vector<double> keys;     // by how many bytes each body is held back
        vector<char> upward;     // for each fork
        vector<Int> bases = {};  // where each came to rest
    };

    vector<Body> bodies;
    vector<Int> body_of;  // each claim's, or -1
    Int forks = 1;  // cascades with several tenants, which must take one side. The first is none.
    Int usual_bytes = 0;

    explicit Pile(const vector<Claim>& claims) : body_of(claims.size(), -1) {
        std::map<Int, vector<Int>> tenants;  // by the time of their birth
        vector<Int> order = indices(length(claims));
        sort_by(order, [&](Int index) { return pair(claims[index].first, claims[index].last); });
        for (Int index : order) {
            auto& [size, first, last, sharing] = claims[index];
            if (sharing && sharing->in_place && body_of[sharing->source] >= 0) {
                bodies[body_of[index] = body_of[sharing->source]].last = last;
            } else if (size) {
                body_of[index] = length(bodies);
                bodies.push_back({size, first, last});
                if (sharing && !sharing->in_place) tenants[first].push_back(index);
            }
        }
        vector<Int> sizes;
        for (Int own = 0; own < length(bodies); ++own) {
            sizes.push_back(bodies[own].size);
            for (Int later = own + 1;
                 later < length(bodies) && bodies[later].first <= bodies[own].last; ++later) {
                bodies[own].neighbours.push_back(later), bodies[later].neighbours.push_back(own);
            }
        }
        std::sort(sizes.begin(), sizes.end());
        usual_bytes = sizes.at(sizes.size() / 2);
        for (auto& [_, born] : tenants) let_overlap(claims, born);
    }

    // Finds where each body comes to rest.
    void drop(Order& order) {
        Int count = length(bodies);
        rests_.assign(count, 0), keys_.resize(count), order.bases.resize(count);
        for (Int body = 0; body < count; ++body)
            keys_[body] = order.keys[body] + bodies[body].waits[order.upward[bodies[body].fork]];
        levels_ = keys_, levels_.resize(round_up(count, 2 * LANES), FALLEN);
        for (Int left = count; left--;) {
            Int body = lowest(), base = order.bases[body] = rests_[body];
            levels_[body] = keys_[body] = FALLEN;
            auto raise = [&](Int other, Int rest) {
                levels_[other] = float(rests_[other] = max(rests_[other], rest)) + keys_[other];
            };
            for (Int top = base + bodies[body].size; Int other : bodies[body].neighbours)
                raise(other, top);
            for (auto& [other, gaps, fork] : bodies[body].sharers)
                raise(other, base + gaps[order.upward[fork]]);
        }
    }

    // Of each claim.
    vector<Int> offsets(const Order& order) const {
        vector<Int> found;
        for (Int body : body_of) found.push_back(body < 0 ? 0 : order.bases[body]);
        return found;
    }

    // Of one drop, in pairs of bodies.
    Int work() const {
        Int pairs = 0;
        for (const Body& each : bodies) pairs += length(each.neighbours) + length(bodies) / LANES;
        return pairs;
    }

private:
    static constexpr Int LANES = 4;
    static constexpr float FALLEN = std::numeric_limits<float>::infinity();
    using Lanes = float __attribute__((vector_size(LANES * sizeof(float))));
    vector<Int> rests_;
    vector<float> keys_, levels_;  // the latter with the rests added

    // This is most of the time of a placement, and compilers do not vectorise it by themselves.
    Int lowest() const {
        Lanes least[2], at[2] = {}, positions = {0, 1, 2, 3};
        least[0] = least[1] = Lanes{} + FALLEN;
        for (Int start = 0; start < length(levels_); start += 2 * LANES)
            for (int half = 0; half < 2; ++half, positions += LANES) {
                Lanes own;
                std::memcpy(&own, &levels_[start + half * LANES], sizeof own);
                at[half] = own < least[half] ? positions : at[half];
                least[half] = own < least[half] ? own : least[half];
            }
        pair best(FALLEN, 0.0f);
        for (int half = 0; half < 2; ++half)
            for (int lane = 0; lane < LANES; ++lane)
                best = min(best, pair(float{least[half][lane]}, float{at[half][lane]}));
        return Int(best.second);
    }

    Neighbour& sharer(Int body, Int other) {
        if (!std::erase(bodies.at(body).neighbours, other))
            throw std::logic_error("a tenant does not live beside its source");
        return bodies[body].sharers.emplace_back(
            Neighbour{other, {bodies[body].size, bodies[body].size}});
    }

    void let_overlap(const vector<Claim>& claims, const vector<Int>& born) {
        bool may_run_up = std::all_of(born.begin(), born.end(), [&](Int index) {
            return claims[index].sharing->above_bytes;
        });
        Int fork = born.size() > 1 && may_run_up ? forks++ : 0;
        for (Int index : born) {
            const Sharing& sharing = *claims[index].sharing;
            Int size = claims[index].size, tenant = body_of[index],
                source = body_of[sharing.source];
            Int below = min(sharing.below_bytes.value_or(size), size);
            Int above =
                bodies.at(source).size + min(sharing.above_bytes.value_or(size), size) - size;
            Neighbour &over_tenant = sharer(tenant, source), &over_source = sharer(source, tenant);
            over_tenant.gaps[0] = below, over_tenant.fork = over_source.fork = fork;
            if (may_run_up) over_source.gaps[fork > 0] = above;
            if (fork) {
                bodies[source].fork = bodies[tenant].fork = fork;
                bodies[source].waits[0] += max<Int>(below, 0) + size / 2.0;
                bodies[tenant].waits[1] += max<Int>(above, 0) + bodies[source].size / 2.0;
            } else if (!may_run_up) {
                bodies[source].waits.fill(max<Int>(below, 0) + usual_bytes);
            } else if (below >= size) {
                bodies[tenant].waits.fill(max<Int>(above, 0) + usual_bytes);
            }
        }
    }
};
