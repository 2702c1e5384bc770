// An NPU and the memories around it: what the engine needs of `cascader.device.description`.
#pragma once

#include "../basics.hpp"

enum class Memory { Sram, Flash, Dram, Io, Stream };
inline auto names_of(Memory) { return array{"sram", "flash", "dram", "io", "stream"}; }

enum class Layout { Nhwc, Bricks };
inline auto names_of(Layout) { return array{"NHWC", "NHCWB16"}; }

constexpr int SRAM_PORT = 0, EXTERNAL_PORT = 1;

struct ReadAhead {
    double commands, dma, feature_map, weights, scales;
    FIELDS(commands, dma, feature_map, weights, scales)
};

struct Timing {
    double burst_bytes;
    ReadAhead read_ahead_bytes;
    double fast_weights_per_cycle, command_cycles_per_word, step_cycles, block_cycles;
    FIELDS(burst_bytes, read_ahead_bytes, fast_weights_per_cycle, command_cycles_per_word,
           step_cycles, block_cycles)
};

struct Npu {
    std::string name;
    Int cores, port_bytes;
    vector<Shape> micro_blocks;
    Shape max_block;
    Int dmas_in_flight, kernels_in_flight, max_block_dependency;
    Timing timing;
    bool reloads_input, has_older_compiler;
    bool table_is_shared;  // with the accumulators, so that other kernels drive it out
    FIELDS(name, cores, port_bytes, micro_blocks, max_block, dmas_in_flight, kernels_in_flight,
           max_block_dependency, timing, reloads_input, has_older_compiler, table_is_shared)
};

// A calibration tries fractions of every figure.
struct Bus {
    double bytes_per_cycle, burst_bytes, read_latency_cycles, write_latency_cycles, max_reads,
        max_writes;
    bool is_external;
    FIELDS(bytes_per_cycle, burst_bytes, read_latency_cycles, write_latency_cycles, max_reads,
           max_writes, is_external)
};

struct Device {
    Npu npu;
    Bus sram_bus, constant_bus, arena_bus;
    FIELDS(npu, sram_bus, constant_bus, arena_bus)

    const Bus& bus(Memory memory) const {
        return memory == Memory::Sram    ? sram_bus
               : memory == Memory::Flash ? constant_bus
                                         : arena_bus;
    }
    bool can_buffer() const { return constant_bus.is_external; }
    bool has_dedicated_sram() const { return arena_bus.is_external; }
};
