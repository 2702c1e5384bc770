// The block dependency that Vela would give a pair of kernels.
//
// `safe_dependency` finds what is safe if the hardware works as we believe. Vela often allows less,
// and nobody outside Arm knows which of its cautions silicon needs, so we go no further than it.
//
// | The kernel reads the result before it | Regor                   | The older core (no U85) |
// |---------------------------------------|-------------------------|-------------------------|
// | Broadcast, transposed or reversed     | 0                       | 0                       |
// | In another shape                      | 0                       | By addresses            |
// | As both operands                      | As for one              | 0                       |
// | At most                               | Blocks before, own jobs | The NPU's limit         |
// | A job's input starts                  | Where the last ended    | At its first tap        |
#pragma once

#include "block_dependency.hpp"

// Vela repeats an edge by laying one tile over another.
inline Int tile_width(const FeatureMap& map) {
    Int left = min(map.tiles.width0, map.shape.width);
    return max(left, map.shape.width - left);
}

// Whether they cannot both be parts of one map, counting those that skip rows or columns.
inline bool is_reshaped(const FeatureMap& written, const FeatureMap& read) {
    bool in_bricks = read.layout == Layout::Bricks;
    auto channel_pitch = [&](const FeatureMap& map) {
        return in_bricks ? map.stride_x : map.stride_c;
    };
    if (written.layout != read.layout || channel_pitch(written) != channel_pitch(read)) return true;
    Int row_pitch = 0, pixel_pitch = 0;  // 0 if neither map moves along that axis
    optional<Int> brick_pitch;
    for (const FeatureMap* map : {&written, &read}) {
        if (map->shape.height > 1) row_pitch = std::gcd(row_pitch, map->stride_y);
        if (map->shape.width > 1) pixel_pitch = std::gcd(pixel_pitch, map->stride_x);
        if (!in_bricks || map->shape.depth <= BRICK) continue;
        if (brick_pitch.value_or(map->stride_c) != map->stride_c) return true;
        brick_pitch = map->stride_c;
    }
    for (const FeatureMap* map : {&written, &read}) {
        Int width = tile_width(*map), depth = map->shape.depth, pixel_bytes = depth * map->stride_c;
        Int row_bytes = in_bricks ? (depth - 1) / BRICK * map->stride_c + width * map->stride_x
                                  : (width - 1) * map->stride_x + pixel_bytes;
        if (brick_pitch && *brick_pitch < width * map->stride_x) return true;
        if (!in_bricks && pixel_pitch && pixel_pitch < pixel_bytes) return true;
        if (row_pitch && row_pitch < row_bytes) return true;
    }
    return false;
}

inline Shape input_of(Shape block, const Window& window, Int depth) {
    return {(block.height - 1) * window.stride_y + window.span_y(),
            (block.width - 1) * window.stride_x + window.span_x(), depth};
}

inline Int allowed_by_regor(const Npu& npu, LastBlocks& before, const Step& step, Int operand) {
    const FeatureMap& read = step.inputs[operand];
    Shape size = step.block;
    if (!step.is_elementwise(operand)) {
        const Mode& mode = step.its_mode();
        size = input_of(step.block, step.workload->window,
                        mode.input_depth ? mode.slab_depth : size.depth);
    }
    Grid jobs(read.shape, size);
    Int most = min({npu.max_block_dependency, jobs.count(), before.count()});
    return before.clear_run(read, most, [&](Int job) { return jobs[job]; }, most);
}

inline Int allowed_by_older_core(const Npu& npu, LastBlocks& before, const Step& step,
                                 Int operand) {
    constexpr Int SLAB_BYTES = 32;
    const FeatureMap& read = step.inputs[operand];
    const Window& window = step.workload->window;
    Shape shape = read.shape, micro = npu.micro_blocks[0];
    Int slab = step.workload->kind == Kind::Conv ? SLAB_BYTES / step.workload->input_bytes[0]
                                                 : shape.depth;
    Shape size = input_of(step.block, window, slab);
    Int height =
        round_up(size.height - max<Int>(window.span_y() - npu.max_block.height, 0), micro.height);
    Int width =
        round_up(size.width - max<Int>(window.span_x() - npu.max_block.width, 0), micro.width);
    Int slabs = ceil_div(shape.depth, slab);
    Grid blocks(step.computed(), step.block);
    auto job_at = [&](Int job) {
        Box block = blocks[floor_div(job, slabs)];
        // It takes the right padding for the top one.
        Int y = max<Int>(block.rows.start * window.stride_y - step.padding.right, 0);
        Int x = max<Int>(block.columns.start * window.stride_x - step.padding.left, 0);
        Int first = modulo(job, slabs) * slab;
        return Box{{y, min(y + height, shape.height)},
                   {x, min(x + width, shape.width)},
                   {first, min(first + slab, shape.depth)}};
    };
    return before.clear_run(read, blocks.count() * slabs, job_at, npu.max_block_dependency);
}

// The limits on a kernel's block dependency, and how it takes the result before it.
struct Pairing {
    Int safe;     // by what its jobs read
    Int allowed;  // by the more generous of Vela's cores
    bool is_related = false, is_rearranged = false, is_broadcast = false, is_reshaped = false;
    FIELDS(safe, allowed, is_related, is_rearranged, is_broadcast, is_reshaped)
};

inline Pairing pairing_of(const Npu& npu, const Program& program, const Step& before,
                          const Step& step) {
    if (before.workload->rearranges()) return {0, 0, true, true};
    Int most = npu.max_block_dependency;
    Pairing pairing{most, most};
    Footprint written(*before.ofm, program.base_of(before.ofm->buffer));
    LastBlocks blocks(program, before);
    Int sharing = 0, shared_operand = 0;  // the older core looks only at the ranges of tiles
    for (Int operand = 0; operand < length(step.inputs); ++operand) {
        const FeatureMap& input = step.inputs[operand];
        Footprint read(input, program.base_of(input.buffer));
        if (!read.hull().meets(written.hull())) continue;
        bool reshapes = is_reshaped(*before.ofm, input), shares = false;
        pairing.is_related = true, pairing.is_reshaped |= reshapes;
        pairing.is_broadcast |= step.is_elementwise(operand) && input.shape != step.computed();
        pairing.safe = min(pairing.safe, safe_dependency(npu, blocks, step, operand));
        pairing.allowed =
            reshapes ? 0 : min(pairing.allowed, allowed_by_regor(npu, blocks, step, operand));
        for (const Patch& tile : written)
            for (const Patch& other : read) shares |= tile.bytes.meets(other.bytes);
        if (shares) ++sharing, shared_operand = operand;
    }
    if (pairing.is_broadcast)
        pairing.allowed = 0;
    else if (pairing.allowed < most && npu.has_older_compiler && sharing < 2)
        pairing.allowed =
            sharing ? max(pairing.allowed, allowed_by_older_core(npu, blocks, step, shared_operand))
                    : most;
    return pairing;
}
