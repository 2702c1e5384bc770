// The boxes that a cascade's steps read and write.
#pragma once

#include <cstdlib>

#include "../schedule/pieces.hpp"

// One run down a cascade's rows, in one band of columns and one slice of channels.
class Pass {
public:
    Pass(const Interleaving& weave, Int band, Range channels)
        : weave_(weave), band_(band), channels_(channels) {}

    // With its maps, its origin and its padding.
    Step step(Int index, Piece piece) const {
        const Stage& stage = weave_.problem.stage(index);
        Box box{piece.rows, weave_.lane(index).columns[band_],
                weave_.tiling.depth ? channels_ : Range{0, stage.shape().depth}};
        Step step;
        step.part = stage.part,
        step.origin = {box.rows.start, box.columns.start, box.channels.start};
        step.ofm = feature_map(stage.write(), box, piece.stripe);
        for (Int operand = 0; operand < length(stage.reads); ++operand) {
            auto [down, across, deep] = stage.windows[operand];
            Box read{down.needed(box.rows), across.needed(box.columns),
                     deep.stride ? box.channels : Range{0, deep.span}};
            step.inputs.push_back(feature_map(stage.reads[operand], read, piece.stripe));
            Range above = down.padded(box.rows), beside = across.padded(box.columns);
            if (!operand) step.padding = {above.start, beside.start, above.stop, beside.stop};
        }
        return step;
    }

private:
    const Interleaving& weave_;
    Int band_;
    Range channels_;

    // Whether the storage is laid out by its shape, and not as the tensor's plain elements.
    bool is_in_rows(const Access& access) const {
        return weave_.ring_of(access) || weave_.problem.storage(access).layout == Layout::Bricks;
    }

    FeatureMap feature_map(const Access& access, const Box& box, Int stripe) const {
        const Storage& storage = weave_.problem.storage(access);
        const Ring* ring = weave_.ring_of(access);
        auto [corner, stride_y, stride_x, stride_c] = addressing(access, box);
        Int row =
            box.rows.start + (access.origin && is_in_rows(access) ? access.origin->height : 0);
        Int height = box.rows.size(), upper = height;
        if (ring) {
            Int held = ring->shape.height * access.split;
            row = ring->refilled
                      ? row - stripe_from_top(weave_, storage.first, stripe).start * access.split
                      : modulo(row - ring->phase * access.split, held);
            upper = min(height, held - row);
        }
        Tiles tiles{upper,
                    upper,
                    box.columns.size(),
                    {corner + row * stride_y, 0, upper < height ? corner : 0, 0}};
        Shape shape{height, box.columns.size(), box.channels.size()};
        return {access.storage, shape,   ring ? ring->layout : storage.layout, tiles, stride_y,
                stride_x,       stride_c};
    }

    // The offset of the box's first column and channel in row 0, and the three strides.
    array<Int, 4> addressing(const Access& access, const Box& box) const {
        const Storage& storage = weave_.problem.storage(access);
        const Ring* ring = weave_.ring_of(access);
        Int size = access.element_bytes, x = box.columns.start, c = box.channels.start;
        if (!access.is_box || !is_in_rows(access)) {
            Int start =
                ring ? modulo(access.offset * size, storage.row_bytes) : access.offset * size;
            auto [down, across, deep] = access.strides;
            return {start + (x * across + c * deep) * size, down * size, across * size,
                    deep * size};
        }
        Shape held = ring ? ring->shape : storage.shape;
        Layout layout = ring ? ring->layout : storage.layout;
        x += access.origin->width, c += access.origin->depth;
        if (ring && weave_.tiling.bands > 1) x -= weave_.lane(storage.first).columns[band_].start;
        if (ring && weave_.tiling.depth) c -= channels_.start;
        Int stride_y = storage.pitch_bytes(held, layout), brick = BRICK * size;
        if (layout == Layout::Nhwc)
            return {(x * held.depth + c) * size, stride_y, held.depth * size, size};
        return {(c / BRICK * held.width + x) * brick, stride_y, brick, held.width * brick};
    }
};

// An output that is transposed or reversed, from its strides in the order of computing.
inline FeatureMap as_stored(const FeatureMap& ofm, const Workload& workload) {
    array<Int, 3> strides = {ofm.stride_y, ofm.stride_x, ofm.stride_c}, axes = workload.stored_axes;
    Int corner = ofm.tiles.offsets[0], size = workload.output_bytes;
    if (auto axis = workload.reversed_axis) corner += (ofm.shape[*axis] - 1) * strides[*axis];
    Shape shape{ofm.shape[axes[0]], ofm.shape[axes[1]], ofm.shape[axes[2]]};
    Int x = shape.width > 1 ? std::abs(strides[axes[1]]) : shape.depth * size;
    Int y = shape.height > 1 ? std::abs(strides[axes[0]]) : shape.width * x;
    return {
        ofm.buffer, shape, ofm.layout, {shape.height, shape.height, shape.width, {corner, 0, 0, 0}},
        y,          x,     size};
}

// Negated: that of a resize's Part, and a pixel later where the step also reads the one before.
inline Padding resize_phase(const Stage& stage, Padding own) {
    const Resampling& resize = *stage.workload->resampling;
    return {stage.padding.top - resize.rows.outputs * (stage.windows[0].rows.padding > own.top),
            stage.padding.left -
                resize.columns.outputs * (stage.windows[0].columns.padding > own.left)};
}
