// The heights, bands and slices that a cascade may have.
#pragma once

#include <set>

#include "pricer.hpp"

constexpr Int EVERY_COUNT = 8;  // heights and numbers of bands up to this, for each level of effort

// Beyond the thin ones, those that divide the rows evenly.
inline std::set<Int> heights_for(const Problem& problem, Int last, bool is_banded) {
    Int height = problem.stage(last).shape().height, most = EVERY_COUNT * problem.effort;
    Int granule = problem.device.npu.micro_blocks[0].height;
    std::set<Int> heights;
    if (is_banded && !problem.is_small()) {
        for (Int rows : {1, 2, 3, 4, 6, 8, 16}) heights.insert(min(rows, height));
        for (Int count = 1; count <= 2 * problem.effort; ++count)
            heights.insert(min(round_up(ceil_div(height, count), granule), height));
        return heights;
    }
    for (Int count = 1; count <= most; ++count) {
        Int even = ceil_div(height, count);
        for (Int rows : {count, round_up(even, granule), height <= 4 * most ? even : 1})
            heights.insert(min(rows, height));
    }
    for (Int scale : {5, 6, 8, 12, 16, 32, 64}) heights.insert(min(most * scale / 4, height));
    return heights;
}

// Each band computes its margins again, and has its own commands.
inline std::set<Int> band_counts_for(const Problem& problem, Int last) {
    constexpr Int FEW_PIXELS = 256;  // a map of no more may be cut into single columns
    const Stage& stage = problem.stage(last);
    auto [height, width, _] = stage.shape();
    std::set<Int> counts;
    auto add = [&, width = width](Int count) {
        counts.insert(ceil_div(width, ceil_div(width, count)));
    };
    Int most = height * width <= FEW_PIXELS ? width : EVERY_COUNT * problem.effort;
    for (Int count = 1; count <= most; ++count) add(count);
    if (stage.is(Kind::Matmul) || height == 1)  // attention has few rows: one for each head
        for (Int count : {12, 16, 32, 64}) add(count);
    return counts;
}

// For a stage on its own: the thinnest, and the fewest channels that are about as fast as any.
//
// Every slicing that is lowered must be encoded, so a large filter has few. 0 is for no slices.
inline vector<Int> slice_depths_for(Pricer& pricer, Int index) {
    constexpr Int SMALL_FILTER_BYTES = 16 * 1024;
    constexpr double NEAR_BEST = 1.01;
    const Problem& problem = pricer.weave.problem;
    Int channels = problem.stage(index).shape().depth;
    if (!pricer.copy_for(index, BRICK) || channels <= BRICK ||
        !Membership(problem, index, index, {.depth = BRICK}).is_admitted())
        return {0};
    vector<Int> depths;
    vector<double> cycles;
    for (Int count = std::bit_ceil(std::uint64_t(ceil_div(channels, BRICK))); count; count /= 2) {
        Int depth = round_up(ceil_div(channels, count), BRICK);
        if (contains(depths, depth)) continue;
        pricer.become({index, index, {.depth = depth}});
        const Effort& effort = pricer.effort(index, true);
        depths.push_back(depth);
        cycles.push_back(
            max(effort.cycles,
                effort.bus_cycles + effort.steps * pricer.copy_for(index, depth)->cycles));
    }
    double least = *std::min_element(cycles.begin(), cycles.end());
    Int best = std::find_if(cycles.begin(), cycles.end(),
                            [&](double own) { return own <= least * NEAR_BEST; }) -
               cycles.begin();
    std::set<Int> chosen = {depths[best], BRICK};
    if (slice_bytes(problem, index, 0) <= SMALL_FILTER_BYTES)
        chosen.insert({depths.back(), depths[depths.size() / 2]});
    else if (depths[best] > 4 * BRICK)
        chosen.insert(depths[best / 2]);
    vector<Int> found;
    for (Int depth : chosen) found.push_back(depth < channels ? depth : 0);
    return found;
}
