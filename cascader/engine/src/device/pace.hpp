// How closely one kernel follows another. The timeline and the search's estimates both ask here.
#pragma once

#include "../basics.hpp"

// When a kernel has done with each thing that the next one needs.
struct Wake {
    double end = 0, body_end = 0, array_free = 0, output_free = 0, block_cycles = 0;
};

// The cycles of a step. Those of a DMA are its latency, as the head, and its body.
struct Pace {
    double head, body, tail;
    double sram_cycles, external_cycles;  // for which it occupies each port
    double block_cycles;
    // How long before its end a kernel must have each unit, and how long before it frees it.
    double takes_array, frees_array, takes_output, frees_output;

    double cycles() const { return head + body + tail; }

    double earliest_start(const Wake& before, Int block_dependency) const {
        return max({
            // A block dependency of n lets a kernel load while n blocks before it are unwritten.
            before.end - block_dependency * before.block_cycles,
            before.body_end - head,
            // The MAC array and the output unit each serve one kernel at a time.
            before.array_free + takes_array - head - body - tail,
            before.output_free + takes_output - head - body - tail,
        });
    }

    Wake wake(double end, double body_end) const {
        return {end, body_end, end - frees_array, end - frees_output, block_cycles};
    }
};

// How long before the end of one kernel the next may start.
inline double head_start(const Pace& before, const Pace& pace, Int block_dependency) {
    return -pace.earliest_start(before.wake(0, -before.tail), block_dependency);
}

// What a DMA gets of a port beside a kernel: all that is left, but no less than the kernel.
inline double bus_share(double cycles, double busy_cycles) {
    return max(cycles - busy_cycles, busy_cycles);
}
