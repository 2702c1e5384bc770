// The best block for a step of each shape.
#pragma once

#include <deque>

#include "pipeline.hpp"

struct Block {
    Shape shape;
    const Mode* mode;
    double cycles;  // of a step that waits for the one before, and fetches its commands meanwhile
    Pace pace;
};

class BlockChoices {
public:
    const std::shared_ptr<Device> device;
    const Job job;

    BlockChoices(std::shared_ptr<Device> its_device, Job its_job)
        : device(std::move(its_device)),
          job(std::move(its_job)),
          commands_(command_cost(*device, job.workload->typical_command_bytes())) {}

    // Similar layers share a workload, and so all that is known of their blocks.
    static BlockChoices& of(const std::shared_ptr<Device>& device, const Job& job) {
        auto& known = job.workload->choices;
        for (auto& each : known)
            if (each->device == device && each->job == job) return *each;
        return *known.emplace_back(std::make_shared<BlockChoices>(device, job));
    }

    const Block& best(Shape shape) {
        return remembered(shape, nullptr, [&] { return chosen(shape); });
    }

    // For a smaller step that reads the weights which were encoded for a step in `main`.
    const Block& beside(Shape shape, const Block& main) {
        const Block& own = best(shape);
        if (!job.weight_memory || (own.shape.depth == main.shape.depth && own.mode == main.mode))
            return own;
        return remembered(shape, &main, [&] {
            Pace pace = cost(*main.mode, shape, main.shape).pace;
            return Block{main.shape, main.mode, ceiling(pace.cycles()), pace};
        });
    }

private:
    static constexpr double WORTH_A_FORMAT = 0.97;  // standard weights mostly take less flash

    // The search asks millions of times, so this is an open hash table.
    struct Slot {
        Shape shape;
        const Block *main = nullptr, *block = nullptr;
    };
    CommandCost commands_;
    vector<Slot> slots_ = vector<Slot>(8);
    std::deque<Block> blocks_;

    Slot& slot_of(Shape shape, const Block* main) {
        std::uint64_t hash = (shape.height * 8191 + shape.width) * 8191 + shape.depth;
        hash = (hash + reinterpret_cast<std::uintptr_t>(main)) * 0x9E3779B97F4A7C15 >> 40;
        for (;; ++hash) {
            Slot& slot = slots_[hash & (slots_.size() - 1)];
            if (!slot.block || (slot.shape == shape && slot.main == main)) return slot;
        }
    }

    template <class Make>
    const Block& remembered(Shape shape, const Block* main, Make make) {
        if (const Block* known = slot_of(shape, main).block) return *known;
        if (2 * blocks_.size() >= slots_.size()) {
            vector<Slot> old(4 * slots_.size());
            old.swap(slots_);
            for (const Slot& each : old)
                if (each.block) slot_of(each.shape, each.main) = each;
        }
        return *(slot_of(shape, main) = {shape, main, &blocks_.emplace_back(make())}).block;
    }

    Cost cost(const Mode& mode, Shape shape, Shape block) const {
        return Pipeline(*device, job, mode, shape, block).cost(mode.weight_bytes_per_channel);
    }

    Block chosen(Shape shape) const {
        const Workload& workload = *job.workload;
        if (workload.kind == Kind::Matmul && shape.height > 1) {  // each row is a step of its own
            Block row = chosen({1, shape.width, shape.depth});
            return row.cycles *= shape.height, row;
        }
        const Mode& standard = workload.least_wasteful(shape);
        Block best = fastest(standard, shape);
        if (!workload.modes.back().format) return best;
        Cost own = cost(standard, shape, best.shape);
        bool waits_for_decoder = own.array > own.mac && own.array > own.pace.external_cycles;
        double least = WORTH_A_FORMAT * with_loading(best, shape);
        for (Int format = 1; format <= workload.modes.back().format; ++format) {
            const Mode& mode = workload.least_wasteful(shape, format);
            // A format that only decodes faster, and is no smaller, helps only a step that waits.
            bool is_smaller = mode.weight_bytes_per_channel < standard.weight_bytes_per_channel;
            if (!waits_for_decoder && !mode.sparse && !is_smaller) continue;
            Block block = fastest(mode, shape);
            if (double cycles = with_loading(block, shape); cycles < least)
                best = block, least = cycles;
        }
        return best;
    }

    // The step's cycles, or those of its share in copying the weights to SRAM if that is more.
    double with_loading(const Block& block, Shape shape) const {
        if (job.weight_memory == Memory::Flash || !device->can_buffer()) return block.cycles;
        double size = double(shape.elements()) / job.workload->pixels *
                      (block.mode->weight_bytes_per_channel + SCALE_BYTES);
        double ahead = device->npu.timing.read_ahead_bytes.dma;
        return max(block.cycles, linear_transfer(*device, Memory::Flash, size, ahead).cycles);
    }

    Block fastest(const Mode& mode, Shape shape) const {
        Block best{};
        double least = ENDLESS;
        for_each_candidate(mode, shape, [&](Shape block) {
            Pace pace = cost(mode, shape, block).pace;
            double port =
                commands_.fetch.port == SRAM_PORT ? pace.sram_cycles : pace.external_cycles;
            double cycles =
                max({pace.cycles(), port + commands_.fetch.bus_cycles, commands_.cycles});
            // Of equally fast blocks, the one that reads least is the least likely to delay a DMA.
            double score = cycles + 1e-3 * (pace.sram_cycles + pace.external_cycles);
            if (score < least) least = score, best = {block, &mode, ceiling(cycles), pace};
        });
        if (!best.mode)
            throw Refusal("No block of a " + job.workload->name + " fits inside " +
                          device->npu.name + ". Check the `storage` table of its description.");
        return best;
    }

    // For a few heights and depths, the block is as wide as fits. It is then shrunk to divide the
    // shape evenly, because a sliver at the edge costs as many weights as a full block.
    template <class Visit>
    void for_each_candidate(const Mode& mode, Shape shape, Visit visit) const {
        const Npu& npu = device->npu;
        Shape micro = mode.work.micro;
        if (mode.resize_width) {
            Int unit = min(micro.width, mode.resize_width);
            return visit(
                Shape{1, evened(shape.width, mode.resize_width / unit * unit, unit), BRICK});
        }
        Int granule = mode.depth_granule, last_height = 0;
        for (Int rows : {1, 2, 3, 4, 6, 8, 16, 128}) {
            Int height =
                evened(shape.height, min(rows * micro.height, npu.max_block.height), micro.height);
            if (height == last_height) continue;
            Int last_depth = 0;
            for (Int channels : {16, 32, 48, 64, 128, 256}) {
                Int depth = min(round_up(min(channels, shape.depth), granule),
                                max(mode.most_depth, granule));
                if (depth == last_depth) continue;
                if (Int widest = mode.widest_block(npu, height, depth))
                    visit(Shape{height, evened(shape.width, widest, micro.width), depth});
                last_depth = depth;
                if (channels >= shape.depth) break;
            }
            last_height = height;
            if (height >= shape.height) break;
        }
    }

    // The smallest multiple of `unit` that covers `extent` in as few pieces as `most` does.
    static Int evened(Int extent, Int most, Int unit) {
        return round_up(ceil_div(extent, ceil_div(extent, most)), unit);
    }
};
