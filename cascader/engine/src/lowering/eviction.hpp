// Brings the bodies of a pile that stick out under its target, by turning others out of their
// place.
//
// Each goes where it displaces the least weight, and those that it displaces go next. A body gains
// weight whenever it is turned out, so the same few do not chase each other for ever. Unlike a new
// drop, this leaves alone the times that already fit. Where it gets nowhere, the ceiling rises.
#pragma once

#include "stacking.hpp"

class Eviction {
public:
    Eviction(const Pile& pile, const Pile::Order& start)
        : pile_(pile), order_(start), bars_(pile.bodies.size()) {
        for (Int own = 0; own < length(bars_); ++own) {
            const Pile::Body& body = pile.bodies[own];
            for (Int other : body.neighbours)
                bars_[own].push_back({other, {-body.size, pile.bodies[other].size}});
            for (const auto& ours : body.sharers)
                for (const auto& theirs : pile.bodies[ours.body].sharers)
                    if (theirs.body == own)
                        bars_[own].push_back({ours.body,
                                              {-ours.gaps[start.upward[ours.fork]],
                                               theirs.gaps[start.upward[theirs.fork]]}});
            weights_.push_back(own_weight(own));
        }
    }

    // If it gets below `known_bytes`.
    optional<Pile::Order> lowered(Int target_bytes, Int known_bytes, Int effort) {
        constexpr Int WORK_PER_RISE = 3000, RISES_TO_DOUBLE = 100;
        for (Int body = 0; body < length(bars_); ++body)
            if (order_.bases[body] + pile_.bodies[body].size > target_bytes) turn_out(body);
        for (Int ceiling = target_bytes; ceiling < known_bytes;
             ceiling += round_up(target_bytes / RISES_TO_DOUBLE + 1, ALIGNMENT)) {
            for (Int work = 0; !homeless_.empty() && work < WORK_PER_RISE * effort;) {
                auto heaviest =
                    std::max_element(homeless_.begin(), homeless_.end(),
                                     [&](Int a, Int b) { return weights_[a] < weights_[b]; });
                Int body = *heaviest;
                if (pile_.bodies[body].size > ceiling) break;
                homeless_.erase(heaviest), settle(body, ceiling), work += length(bars_[body]) + 8;
            }
            if (homeless_.empty()) return order_;
        }
        return nullopt;
    }

private:
    static constexpr Int HOMELESS = -1;
    struct Bar {
        Int other;
        Range distances;  // from its base, both ends open, at which we may not start
    };
    const Pile& pile_;
    Pile::Order order_;
    vector<vector<Bar>> bars_;
    vector<Int> weights_, homeless_;
    vector<pair<Int, Int>> opening_, closing_;  // addresses and weights
    Chance chance_;

    Int own_weight(Int body) const {
        return Int(std::sqrt(pile_.bodies[body].size)) * (length(bars_[body]) + 1);
    }

    void turn_out(Int body) { order_.bases[body] = HOMELESS, homeless_.push_back(body); }

    void settle(Int body, Int ceiling) {
        Int base = order_.bases[body] = cheapest_base(body, ceiling - pile_.bodies[body].size);
        for (auto [other, distances] : bars_[body]) {
            Int distance = base - order_.bases[other];
            if (order_.bases[other] == HOMELESS || distance <= distances.start ||
                distance >= distances.stop)
                continue;
            turn_out(other);
            weights_[other] =
                min(weights_[other] + weights_[other] / 32 + own_weight(other) / 2, Int{1} << 44);
        }
    }

    // At either end of the tightest of the stretches that cost least.
    Int cheapest_base(Int body, Int highest) {
        opening_ = {{highest, NEVER}}, closing_ = {{0, 0}};
        for (auto [other, distances] : bars_[body]) {
            if (order_.bases[other] == HOMELESS) continue;
            opening_.push_back({order_.bases[other] + distances.start, weights_[other]});
            closing_.push_back({order_.bases[other] + distances.stop, weights_[other]});
        }
        for (auto* each : {&opening_, &closing_})
            std::sort(each->begin(), each->end(),
                      [](auto& a, auto& b) { return a.first < b.first; });
        std::tuple best(NEVER, Int{0}, Int{0});  // the weight, the spare bytes and the start
        Int weight = 0;
        auto next = opening_.begin();
        for (auto end = closing_.begin(); end != closing_.end() && end->first <= highest; ++end) {
            Int start = end->first;
            weight -= end->second;
            if (start < 0 || (end + 1 != closing_.end() && end[1].first == start)) continue;
            for (; next->first < start; ++next) weight += next->second;
            best = min(best, std::tuple(weight, next->first - start, start));
        }
        return std::get<2>(best) + std::get<1>(best) * chance_.happens(0.5);
    }
};
