// Addresses for many buffers that fill the memory at nearly all times, as loads that run ahead do.
//
// Much depends on the order in which a pile's bodies fall, so many orders of preference are tried,
// and then more that are like the best so far. The chance in them is seeded.
#pragma once

#include <cmath>
#include <numbers>

#include "pile.hpp"

// Libraries round `log` and `pow` each in their own way, and a last bit could decide a placement.
inline double logarithm(double value) {
    int twos;
    double fraction = std::frexp(value, &twos), ratio = (fraction - 1) / (fraction + 1), sum = 0;
    for (int odd = 33; odd > 0; odd -= 2) sum = sum * ratio * ratio + 2.0 / odd;
    return sum * ratio + twos * std::numbers::ln2;
}

inline double exponential(double value) {  // of a value within 5 of 0
    double sum = 1;
    for (int term = 40; term > 0; --term) sum = 1 + sum * value / term;
    return sum;
}

// The same numbers with every standard library.
class Chance {
public:
    double between(double low, double high) {
        std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        return low + (high - low) * 0x1p-53 * double(Int((bits ^ bits >> 31) >> 11));
    }
    bool happens(double probability) { return between(0, 1) < probability; }
    double noise() { return between(-1.2, 1.2) + between(-1.2, 1.2); }  // of variance near 1
    double power_of_ten(double low, double high) {
        return exponential(std::numbers::ln10 * between(low, high));
    }

private:
    std::uint64_t state_ = 0;
};

class Stacker {
public:
    Stacker(const vector<Claim>& claims, Int target_bytes)
        : pile_(claims), target_bytes_(target_bytes) {
        vector<Int> live = live_bytes(claims);
        double most = *std::max_element(live.begin(), live.end());
        vector<double> crowding = {0};
        for (Int size : live) {
            double share = size / most, cube = share * share * share;
            crowding.push_back(crowding.back() + cube * cube * cube * cube);
        }
        for (auto& body : pile_.bodies) {
            Int peak = *std::max_element(&live[body.first], &live[body.last] + 1);
            double crowded = logarithm(crowding[body.last + 1] - crowding[body.first] + 1e-12);
            traits_.push_back({crowded, logarithm(body.size),
                               double(body.first + body.last) / length(live), double(peak)});
        }
    }

    // Where maps alone nearly fill the memory, some orders then keep them as they lie in this
    // model.
    void follow(const vector<Claim>& maps, const vector<Int>& offsets) {
        constexpr double CROWDED_SHARE = 0.7;
        vector<Int> live = live_bytes(maps);
        for (Int index = 0; index < length(maps); ++index) {
            const auto& [size, first, last, sharing] = maps[index];
            if (!size ||
                *std::max_element(&live[first], &live[last] + 1) < CROWDED_SHARE * target_bytes_)
                continue;
            bool is_upward =
                sharing && !may_run_down(offsets[index] - offsets[sharing->source], size,
                                         maps[sharing->source].size, sharing->below_bytes);
            model_.push_back({pile_.body_of[index], offsets[index], is_upward});
        }
    }

    const Pile& pile() const { return pile_; }

    // One within the target, or the lowest that was found.
    const Pile::Order& best(Int effort) {
        constexpr Int GENERATIONS = 4, WORK = 1 << 16;  // of a generation
        orders_.resize(std::clamp<Int>(WORK * effort / (pile_.work() + 1), 3, 48));
        for (Int round = 0; round < GENERATIONS * length(orders_) && least_ > 0; ++round) {
            Pile::Order& order = orders_[round % length(orders_)];
            order = round < length(orders_) ? first_order()
                    : round % 2             ? with_tall_ones_sooner(order)
                                            : like_the_best();
            if (round < length(orders_) && round % 2 == 0) keep_to_model(order);
            weigh(order);
        }
        return best_;
    }

private:
    static constexpr double MUTATED_SHARE = 0.15;
    struct Traits {
        double crowding, log_size, lateness, peak_bytes;
    };
    struct Modelled {
        Int body, offset;
        bool is_upward;
    };
    vector<Modelled> model_;
    Pile pile_;
    Int target_bytes_;
    vector<Traits> traits_;
    Chance chance_;
    vector<Pile::Order> orders_;
    Pile::Order best_;
    double least_ = ENDLESS;

    Int excess(const Pile::Order& order, Int body) const {
        return max<Int>(order.bases[body] + pile_.bodies[body].size - target_bytes_, 0);
    }

    Int most_excess(const Pile::Order& order) const {
        Int most = 0;
        for (Int body = 0; body < length(traits_); ++body) most = max(most, excess(order, body));
        return most;
    }

    void weigh(Pile::Order& order) {
        pile_.drop(order);
        double score = most_excess(order);
        for (Int body = 0; body < length(traits_); ++body)
            score += double(excess(order, body)) / length(traits_);
        if (score < least_) least_ = score, best_ = order;
    }

    // Those long alive at crowded times go first.
    Pile::Order first_order() {
        Pile::Order order{{}, vector<char>(pile_.forks)};
        for (Int fork = 1; fork < pile_.forks; ++fork) order.upward[fork] = chance_.happens(0.5);
        double by_size = chance_.between(0, 1.5), by_noise = chance_.between(0, 0.5),
               by_time = chance_.between(-3, 3);
        double by_merit = pile_.usual_bytes * chance_.power_of_ten(-2, 0),
               by_peak = chance_.between(0, 0.3);
        double sum = 0, squares = 0, count = length(traits_);
        for (const Traits& each : traits_) {
            double merit = order.keys.emplace_back(each.crowding + by_size * each.log_size +
                                                   by_noise * chance_.noise());
            sum += merit, squares += merit * merit;
        }
        double spread = std::sqrt(max(squares / count - sum * sum / count / count, 0.0)) + 1e-6;
        for (Int body = 0; body < length(traits_); ++body) {
            double merit =
                (order.keys[body] - sum / count) / spread + by_time * traits_[body].lateness;
            order.keys[body] = -merit * by_merit - traits_[body].peak_bytes * by_peak;
        }
        return order;
    }

    // The low ones fall before the loads, and the high ones after.
    void keep_to_model(Pile::Order& order) {
        constexpr double FIRMNESS = 8;
        double middle = chance_.between(0, 0.3) * target_bytes_;
        for (auto [body, offset, _] : model_)
            order.keys[body] = FIRMNESS * (offset - middle),
            order.upward[pile_.bodies[body].fork] = false;
        for (auto [body, _, is_upward] : model_)
            if (Int fork = pile_.bodies[body].fork) order.upward[fork] |= is_upward;
    }

    Pile::Order with_tall_ones_sooner(Pile::Order order) {
        double most_share = chance_.between(0, 1);
        for (Int body = 0; body < length(traits_); ++body)
            if (excess(order, body))
                order.keys[body] -= chance_.between(0, most_share) * order.bases[body];
        for (Int fork = 1; fork < pile_.forks; ++fork)
            order.upward[fork] = best_.upward[fork] ^ chance_.happens(MUTATED_SHARE);
        return order;
    }

    Pile::Order like_the_best() {
        Pile::Order order = with_tall_ones_sooner(best_);
        vector<char> is_near(traits_.size());
        for (Int body = 0, most = most_excess(best_); body < length(traits_); ++body) {
            if (2 * excess(best_, body) <= most) continue;
            is_near[body] = true;
            for (Int other : pile_.bodies[body].neighbours) is_near[other] = true;
            for (auto& each : pile_.bodies[body].sharers) is_near[each.body] = true;
        }
        double shift = chance_.power_of_ten(-1.5, -0.3) * target_bytes_;
        for (Int body = 0; body < length(traits_); ++body)
            if (is_near[body] && chance_.happens(MUTATED_SHARE))
                order.keys[body] += shift * chance_.noise();
        return order;
    }
};
