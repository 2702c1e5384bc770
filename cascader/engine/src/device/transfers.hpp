// What moving bytes costs on the NPU's two ports: the SRAM port and the external one.
//
// Three things bound a transfer. A memory delivers so many bytes a cycle. It takes only so many
// bursts at once, each for a whole latency, so short bursts waste it. And a reader can order only
// as much as it has room for.
#pragma once

#include <numeric>

#include "description.hpp"
#include "pace.hpp"

constexpr double WRITING = 0;  // in place of the bytes that a reader may have on order

struct Transfer {
    int port;
    bool is_write;
    double latency_cycles, beats;
    double bus_cycles;    // for which it occupies the memory
    double queue_cycles;  // for which it fills the port's outstanding transfers
    double cycles;        // that it takes when alone, without the first latency
};

// Those of one step: at most five inputs, weights, scales and the output.
class Transfers {
public:
    const Transfer& add(const Transfer& transfer) { return all_.at(count_++) = transfer; }
    const Transfer* begin() const { return all_.data(); }
    const Transfer* end() const { return all_.data() + count_; }

    // The least time in which one port can carry its share.
    double port_cycles(int port) const {
        double busy = 0, queued[2] = {0, 0};
        for (const Transfer& each : *this)
            if (each.port == port)
                busy += each.bus_cycles, queued[each.is_write] += each.queue_cycles;
        return max({busy, queued[0], queued[1]});
    }

private:
    array<Transfer, 8> all_;
    int count_ = 0;
};

inline double burst_bytes(const Device& device, const Bus& bus) {
    return max(device.npu.timing.burst_bytes, bus.burst_bytes);
}

inline Transfer transfer(const Device& device, const Bus& bus, double beats, double bursts,
                         double ahead_bytes) {
    bool is_write = ahead_bytes == WRITING;
    double word = device.npu.port_bytes;
    double latency = is_write ? bus.write_latency_cycles : bus.read_latency_cycles;
    double queue_cycles = bursts * (latency / max(is_write ? bus.max_writes : bus.max_reads, 1.0));
    double per_byte = max(1 / bus.bytes_per_cycle, is_write ? 0 : latency / ahead_bytes);
    double bus_cycles = beats * (word / bus.bytes_per_cycle);
    double cycles = max(beats * (word * per_byte), queue_cycles);
    return {bus.is_external, is_write, latency, beats, bus_cycles, queue_cycles, cycles};
}

inline Transfer linear_transfer(const Device& device, Memory memory, double size,
                                double ahead_bytes) {
    const Bus& bus = device.bus(memory);
    return transfer(device, bus, size / device.npu.port_bytes, size / burst_bytes(device, bus),
                    ahead_bytes);
}

// Where a feature map lies, as far as the bus can tell.
struct Operand {
    Memory memory;
    Layout layout;
    Int stride_x_bytes;  // between neighbouring pixels; it decides how long NHWC bursts can be
    array<bool, 3> broadcast = {};
    FIELDS(memory, layout, stride_x_bytes, broadcast)
    bool operator==(const Operand&) const = default;
};

// How the blocks of one step pass over a feature map, counting what they read twice.
struct BlockPass {
    double rows, columns;
    double column_pieces;  // a burst ends at the edge of a block
    double depth, depth_pieces, passes = 1;
};

// Splits the walk into contiguous runs, and those into bursts.
inline Transfer feature_map_transfer(const Device& device, const Operand& operand,
                                     Int element_bytes, const BlockPass& walk, double ahead_bytes) {
    const Bus& bus = device.bus(operand.memory);
    double word = device.npu.port_bytes, rows = walk.rows * walk.passes;
    double runs, run_bytes, run_beats;
    if (operand.layout == Layout::Bricks) {
        runs = rows * walk.column_pieces * ceiling(walk.depth / BRICK);
        run_bytes = walk.columns / walk.column_pieces * (BRICK * element_bytes);
        run_beats = run_bytes / word;
    } else {
        double piece_bytes = walk.depth / walk.depth_pieces * element_bytes;
        double pixels =
            piece_bytes == operand.stride_x_bytes ? walk.columns / walk.column_pieces : 1;
        runs = rows * walk.columns * walk.depth_pieces / pixels;
        run_bytes = piece_bytes * pixels;
        // Runs start at every multiple of this within a word, equally often.
        double alignment = std::gcd(operand.stride_x_bytes, device.npu.port_bytes);
        run_beats = (ceiling(run_bytes / alignment) * alignment + (word - alignment)) / word;
    }
    double bursts = runs * ceiling(run_bytes / burst_bytes(device, bus));
    return transfer(device, bus, runs * run_beats, bursts, ahead_bytes);
}

constexpr Int TYPICAL_COMMAND_BYTES = 96;  // assumed for a step until its commands are known

struct CommandCost {
    Transfer fetch;
    double cycles;  // to fetch and to parse
};

inline CommandCost command_cost(const Device& device, Int size, Memory home = Memory::Flash) {
    const Timing& timing = device.npu.timing;
    Transfer fetch = linear_transfer(device, home, size, timing.read_ahead_bytes.commands);
    return {fetch, max(fetch.cycles, size / 4.0 * timing.command_cycles_per_word)};
}

// With no destination, it goes to the NPU's table memory.
inline Transfers dma_transfers(const Device& device, Memory source, optional<Memory> destination,
                               Int size) {
    Transfers both;
    both.add(linear_transfer(device, source, size, device.npu.timing.read_ahead_bytes.dma));
    if (destination) both.add(linear_transfer(device, *destination, size, WRITING));
    return both;
}

// Of a DMA that has the buses to itself.
inline Pace dma_pace(const Transfers& transfers) {
    Pace pace{};
    pace.body = max(transfers.port_cycles(SRAM_PORT), transfers.port_cycles(EXTERNAL_PORT));
    for (const Transfer& each : transfers) {
        pace.head += each.latency_cycles;
        pace.body = max(pace.body, each.cycles);
        (each.port == SRAM_PORT ? pace.sram_cycles : pace.external_cycles) += each.bus_cycles;
    }
    pace.body = ceiling(pace.body);
    return pace;
}

inline Pace load_pace(const Device& device, Int size, optional<Memory> destination = Memory::Sram) {
    return dma_pace(dma_transfers(device, Memory::Flash, destination, size));
}

// The share of the SRAM's time that a long load takes.
inline double load_share(const Device& device) {
    Pace load = load_pace(device, 1 << 14);
    return load.sram_cycles / load.body;
}

// The share of its time that a kernel loses beside a load, when the two want so much of the SRAM.
inline double crowding(double sram_share) { return std::clamp(sram_share - 1, 0.0, 0.5); }
