// The cycles of one NPU step in a given block.
//
// Blocks flow through three stages: *load* the input, *multiply* it by the weights, and *finish* by
// rescaling and storing. The stages work on different blocks at once, so a step takes as long as
// its busiest stage or port (the *body*), plus the time that the first block needs to reach that
// stage (the *head*) and the last to leave it (the *tail*).
#pragma once

#include "workload.hpp"

struct Cost {
    Pace pace;
    double mac;    // the cycles of the MAC array
    double array;  // the same, with its waits for the weight decoder
    double output;
    Transfers transfers;
};

// How blocks divide one axis of a step's output.
struct BlockAxis {
    double extent, blocks;
    double first;  // the size of every block but the last
    double last;

    BlockAxis(double whole, double block)
        : extent(whole),
          blocks(ceiling(whole / block)),
          first(min(block, whole)),
          last(whole - (blocks - 1) * block) {}

    // Input rows or columns that the blocks load, each subkernel for itself.
    double spanned(Int stride, Int span, Int padding) const {
        if (span == 1 && stride == 1) return extent;
        Int step = stride * ceil_div(span, SUBKERNEL);
        double all = extent * step + blocks * (span - step);
        return padding ? max(all - padding, 1.0) : all;
    }
};

class Pipeline {
public:
    Pipeline(const Device& device, const Job& job, const Mode& mode, Shape shape, Shape block,
             Padding padding = {})
        : device_(device),
          job_(job),
          workload_(*job.workload),
          mode_(mode),
          padding_(padding),
          y_(shape.height, block.height),
          x_(shape.width, block.width),
          z_(shape.depth, block.depth),
          planes_(y_.blocks * x_.blocks),
          channels_(ceiling(z_.extent / mode.work.channel_granule) * mode.work.channel_granule),
          slices_(mode.input_depth ? ceiling(double(workload_.ifm_depth) / mode.input_depth) : 1) {}

    Cost cost(double weight_bytes_per_channel) const {
        const Timing& timing = device_.npu.timing;
        Cost cost;
        double blocks = planes_ * z_.blocks;
        double last_share = y_.last * x_.last * z_.last / (y_.extent * x_.extent * z_.extent);
        std::tie(cost.mac, cost.array) = array_cycles(weight_bytes_per_channel);
        cost.output = y_.extent * x_.extent * channels_ * mode_.work.output_cycles;

        double fills = add_loads(cost.transfers), load = 0;
        for (const Transfer& each : cost.transfers) load = max(load, each.cycles);
        Transfer written = store();
        double multiply = cost.array + blocks * timing.block_cycles;
        double finish = max(cost.output, written.cycles), last_finish = finish * last_share;
        // One half of the input buffer is refilled, a latency later, only once it has been used.
        double refills =
            (load + multiply + (fills - 1) * cost.transfers.begin()->latency_cycles) / 2;
        if (auto memory = job_.weight_memory) {
            // Each block of height and width reads them anew, and few scales can be read ahead.
            auto ahead = timing.read_ahead_bytes;
            double weight_bytes = planes_ * z_.extent * weight_bytes_per_channel;
            double scale_bytes = planes_ * channels_ * SCALE_BYTES;
            double weights =
                cost.transfers.add(linear_transfer(device_, *memory, weight_bytes, ahead.weights))
                    .cycles;
            double scales =
                cost.transfers.add(linear_transfer(device_, *memory, scale_bytes, ahead.scales))
                    .cycles;
            multiply = max(multiply, weights), finish = max(finish, scales);
            last_finish =
                max(last_finish, scales * (z_.last * SCALE_BYTES - ahead.scales) / scale_bytes);
        }
        double latency = 0;
        for (const Transfer& each : cost.transfers) latency = max(latency, each.latency_cycles);
        cost.transfers.add(written);
        double sram = cost.transfers.port_cycles(SRAM_PORT);
        double external = cost.transfers.port_cycles(EXTERNAL_PORT);

        double body = max({load, multiply, finish, refills, sram, external});
        double first_load = load / fills;
        double whole = max({
            body,
            load + multiply / (blocks * slices_) + last_finish,
            first_load + multiply + last_finish,
            first_load + multiply / blocks + finish * (1 - last_share) + last_finish,
        });
        double fill = min(first_load, whole - body),
               head = fill + (latency + timing.step_cycles / 2);
        // At the end of the tail all stages are free, and only writes are under way.
        double settle = written.latency_cycles + timing.step_cycles / 2,
               drain = last_finish + settle;
        double tail = whole - body - fill + settle;
        cost.pace = {head,
                     body,
                     tail,
                     sram,
                     external,
                     body / blocks,
                     multiply + drain,
                     drain,
                     finish + settle,
                     settle};
        return cost;
    }

private:
    const Device& device_;
    const Job& job_;
    const Workload& workload_;
    const Mode& mode_;
    Padding padding_;
    BlockAxis y_, x_, z_;
    double planes_, channels_;
    double slices_;  // in which a block loads its input channels, multiplying one as the next loads

    // Each weight is decoded once a block and used for all its micro-blocks, so a block of few
    // pixels waits for the decoder. Gives the cycles without and with those waits.
    pair<double, double> array_cycles(double weight_bytes_per_channel) const {
        const ChannelWork& work = mode_.work;
        if (!work.mac_cycles) return {0, 0};
        double decode = work.decode_cycles, height = work.micro.height, width = work.micro.width;
        if (mode_.fast_weights)  // this format spells out its padding, and all of it is decoded
            decode =
                max(decode, weight_bytes_per_channel / device_.npu.timing.fast_weights_per_cycle);
        if (work.lays_rows_flat && y_.extent == 1 && Int(x_.extent) % 2 == 0) width *= 2;
        double rows = ceiling(y_.first / height) * work.mac_cycles;
        double last_rows = ceiling(y_.last / height) * work.mac_cycles;
        double columns = ceiling(x_.first / width), last_columns = ceiling(x_.last / width);
        double above = y_.blocks - 1, beside = x_.blocks - 1;
        auto row_of_blocks = [&](double cycles) {
            return beside * max(cycles * columns, decode) + max(cycles * last_columns, decode);
        };
        double busy = (above * rows + last_rows) * (beside * columns + last_columns);
        return {busy * channels_,
                (above * row_of_blocks(rows) + row_of_blocks(last_rows)) * channels_};
    }

    // Gives how often the input buffer is filled.
    double add_loads(Transfers& transfers) const {
        double ahead = device_.npu.timing.read_ahead_bytes.feature_map;
        BlockPass first = first_input_pass();
        for (Int operand = 0; operand < length(job_.inputs); ++operand) {
            BlockPass walk = operand ? other_input_pass(operand) : first;
            Int size = workload_.input_bytes.at(operand);
            transfers.add(feature_map_transfer(device_, job_.inputs[operand], size, walk, ahead));
        }
        return planes_ * first.depth_pieces * first.passes;
    }

    BlockPass first_input_pass() const {
        const Window& window = workload_.window;
        double rows = y_.spanned(window.stride_y, window.span_y(), padding_.top + padding_.bottom);
        double columns =
            x_.spanned(window.stride_x, window.span_x(), padding_.left + padding_.right);
        if (workload_.upscale != Upscale::None)
            rows = (rows + y_.blocks) / 2, columns = (columns + x_.blocks) / 2;
        if (auto& resize = workload_.resampling) {
            double taps = 1 + (resize->sampling == Sampling::Bilinear);
            rows = taps * y_.extent;
            columns =
                x_.extent * resize->columns.inputs / resize->columns.outputs + taps * x_.blocks;
        }
        double pieces = x_.blocks * ceil_div(window.span_x(), SUBKERNEL);
        if (!mode_.input_depth) return {rows, columns, pieces, z_.extent, z_.blocks};
        double passes = z_.blocks > 1 && !keeps_input() ? z_.blocks : 1;
        return {rows, columns, pieces, double(workload_.ifm_depth), slices_, passes};
    }

    bool keeps_input() const {
        const Window& window = workload_.window;
        auto loaded = [&](double outputs, Int stride, Int span) {
            Int positions =
                (Int(outputs) - 1) * stride + span + (workload_.upscale == Upscale::Nearest);
            return workload_.upscale == Upscale::None ? positions : (positions + 1) / 2;
        };
        Int pixels = loaded(y_.first, window.stride_y, window.span_y()) *
                     loaded(x_.first, window.stride_x, window.span_x());
        return max(window.span_y(), window.span_x()) <= SUBKERNEL && pixels <= mode_.kept_pixels;
    }

    BlockPass other_input_pass(Int operand) const {
        // A product reads a pixel for each channel, anew for each block of pixels.
        if (workload_.kind == Kind::Matmul && operand == 1 && workload_.has_ifm2)
            return {1, z_.extent, z_.blocks, double(workload_.ifm_depth), slices_, planes_};
        auto [one_row, one_column, one_channel] = job_.inputs[operand].broadcast;
        return {one_row ? y_.blocks : y_.extent, one_column ? x_.blocks : x_.extent, x_.blocks,
                one_channel ? z_.blocks : z_.extent, z_.blocks};
    }

    Transfer store() const {
        const BlockAxis* computed[] = {&y_, &x_, &z_};
        auto& axes = workload_.stored_axes;
        const BlockAxis &y = *computed[axes[0]], &x = *computed[axes[1]], &z = *computed[axes[2]];
        // Results leave each core a brick of channels at a time, which in NHWC cuts bursts short.
        double pieces = z.blocks;
        if (job_.ofm.layout == Layout::Nhwc)
            pieces = max(pieces, ceiling(z.extent / (BRICK * device_.npu.cores)));
        BlockPass walk{y.extent, x.extent, x.blocks, z.extent, pieces};
        return feature_map_transfer(device_, job_.ofm, workload_.output_bytes, walk, WRITING);
    }
};
