// The stripes of one stage, when each runs, and which rows they leave alive.
#pragma once

#include "rings.hpp"

// What one read needs of a storage, in the storage's own rows and columns.
struct Need {
    vector<Range> rows, columns;  // no columns unless there are several bands
    Int row_time;
    Int halo;  // the rows that neighbouring stripes share
};

// The steps of one stage: each range of rows, in each band of columns.
struct Lane {
    vector<Range> rows, columns;
    vector<Int> time;  // of each range of rows
    Int row_time;      // how long one of its rows lasts in the steady state
    vector<Need> needs;
    optional<Ring> ring;  // of the tensor that it creates, if that exists only in part
};

// A reader inside the cascade.
struct Demand {
    Int stage;
    const vector<Int>* time;
    const Need* need;
};

// Ranges of `step` positions that cover `extent`; the first has `phase` unless that is 0.
inline void cut_into(vector<Range>& ranges, Int extent, Int step, Int phase = 0) {
    ranges.clear();
    for (Int start = 0, stop = phase ? phase : step; start < extent; start = stop, stop += step)
        ranges.push_back({start, min(stop, extent)});
}

// Ranges that each hold those of all demands, and together leave no position out.
inline void cover(vector<Range>& ranges, const vector<Demand>& demands, vector<Range> Need::* axis,
                  Int extent, Int quantum) {
    ranges = demands[0].need->*axis;
    for (Int n = 0, covered = 0; n < length(ranges); ++n) {
        auto [start, stop] = ranges[n];
        for (const Demand& other : demands) {
            Range its = (other.need->*axis).at(n);
            start = min(start, its.start), stop = max(stop, its.stop);
        }
        ranges[n] = {min(floor_div(start, quantum) * quantum, covered),
                     min(round_up(stop, quantum), extent)};
        covered = ranges[n].stop;
    }
    ranges.back().stop = extent;
}

// The time of each stripe: as late as its readers allow, and no faster than a steady pace.
inline void time_on_demand(Lane& lane, const vector<Demand>& demands, Int step) {
    Int count = length(lane.rows), pace = step * lane.row_time;
    auto& time = lane.time;
    time.assign(count, NEVER);
    for (const Demand& demand : demands) {
        const auto& needed = demand.need->rows;
        for (Int n = 0, reader = 0; n < count; ++n) {
            while (reader < length(needed) && needed[reader].stop <= lane.rows[n].start) ++reader;
            if (reader == length(needed)) break;
            time[n] = min(time[n], (*demand.time)[reader]);
        }
    }
    for (Int n = 1; n < count; ++n)  // rows that nothing reads follow at the same pace
        if (time[n] == NEVER) time[n] = time[n - 1] + pace;
    for (Int n = count - 1; n--;) time[n] = min(time[n], time[n + 1] - pace);
}

// At a time, the lowest row that is yet to be read once it is the turn of `stage`.
inline Int oldest_row(const vector<Demand>& demands, Int time, Int stage) {
    Int oldest = NEVER;
    for (const Demand& demand : demands) {
        auto next = std::lower_bound(demand.time->begin(), demand.time->end(),
                                     time + (demand.stage < stage));
        if (next != demand.time->end())
            oldest = min(oldest, demand.need->rows[next - demand.time->begin()].start);
    }
    return oldest;
}

// The same for each of some rising times, in one sweep.
inline void oldest_rows(vector<Int>& oldest, const vector<Demand>& demands,
                        const vector<Int>& times, Int stage) {
    oldest.assign(times.size(), NEVER);
    for (const Demand& demand : demands) {
        const auto& own = *demand.time;
        for (Int n = 0, next = 0; n < length(times); ++n) {
            while (next < length(own) && own[next] < times[n] + (demand.stage < stage)) ++next;
            if (next == length(own)) break;
            oldest[n] = min(oldest[n], demand.need->rows[next].start);
        }
    }
}
