// What a cascade may keep in the rows of its input that it has finished with.
//
// Running downwards, the input dies from its start. Late rings and then the output lie there, or as
// far before it as they must so as never to catch up with a row that is still to be read:
//
//     [ early rings | late rings | output, growing ->      ]
//                       [ dead rows     | input, dying ->           ]
//     <- lead_bytes ---->
#pragma once

#include "interleaving.hpp"

// `tenant` may lie over `source`, if it starts at least `lead_bytes` before it.
struct Overlap {
    static constexpr Int RINGS = -1;  // as the tenant: those of the cascade, all together
    Int source, tenant;
    Int size;               // of the tenant
    Int lead_bytes;         // a negative one lets it start that far inside
    bool in_place = false;  // it may only lie exactly on it
};

// What tenants save, when they lie over one source in the order in which they are added.
class Saving {
public:
    explicit Saving(Int source_bytes) : source_bytes_(source_bytes), together_(source_bytes) {}

    void add(Int size, Int lead_bytes) {
        together_ = max({together_, before_ + lead_bytes + source_bytes_, before_ + size});
        before_ += size;
    }
    Int bytes() const { return max<Int>(source_bytes_ + before_ - together_, 0); }

private:
    Int source_bytes_, together_, before_ = 0;
};

// Whether two accesses cover their whole storages, element for element in the same bytes.
inline bool mirrors(const Problem& problem, const Access& read, const Access& write) {
    const Storage &source = problem.storage(read), &output = problem.storage(write);
    auto is_plain = [&](const Access& access) {
        const Storage& own = problem.storage(access);
        return access.is_whole && access.element_bytes == own.element_bytes &&
               (own.layout == Layout::Nhwc || own.shape == write.shape);
    };
    return source.layout == output.layout && source.size == output.size &&
           source.tensor.size == output.tensor.size && read.shape == write.shape &&
           is_plain(read) && is_plain(write);
}

// An elementwise stage that runs whole may put each result where this operand of it was.
inline optional<Int> overwritten(const Problem& problem, Int index) {
    const Stage& stage = problem.stage(index);
    if (!stage.is(Kind::Elementwise) || !stage.write().origin ||
        problem.written(index).first != index)
        return nullopt;
    for (const Access& own : stage.reads) {
        const Storage& source = problem.storage(own);
        auto suits = [&](const Access& read) {
            return read.storage != own.storage || mirrors(problem, read, stage.write());
        };
        bool dies = source.last == index && source.memory == problem.written(index).memory;
        if (dies && own.storage != stage.write().storage &&
            std::all_of(stage.reads.begin(), stage.reads.end(), suits))
            return own.storage;
    }
    return nullopt;
}

// The furthest that writes to `output` get beyond the oldest live byte of `source`.
inline Int output_lead(const Interleaving& weave, const Storage& source, const Storage& output) {
    // Running upwards, the bytes that round a size up lie before the first row.
    Int before = (output.size - output.shape.height * output.row_bytes) * weave.tiling.upward;
    Int lead = output.size - source.size;
    for (Int writer : output.writers) {
        if (writer > weave.last) break;
        const Lane& lane = weave.lane(writer);
        const auto& oldest = weave.oldest_during(lane, weave.demands_on(source), writer);
        Int top = weave.top(weave.problem.stage(writer).write());
        for (Int n = 0; n < length(oldest); ++n) {
            Int dead_bytes = min(oldest[n], source.shape.height) * source.row_bytes;
            lead = max(lead, (lane.rows[n].stop + top) * output.row_bytes + before - dead_bytes);
        }
    }
    return round_up(lead, ALIGNMENT);
}

// Each ring must lie in bytes that are dead when it is first written.
inline Int ring_lead(const Interleaving& weave, const Storage& source) {
    const auto& demands = weave.demands_on(source);
    Int lead = -NEVER;
    weave.block.for_each_extent([&](Int creator, Range bytes) {
        for (Int writer : weave.problem.written(creator).writers) {
            Int dead_rows =
                min(oldest_row(demands, weave.lane(writer).time[0], writer), source.shape.height);
            lead = max(lead, bytes.stop - dead_rows * source.row_bytes);
        }
    });
    return round_up(lead, ALIGNMENT);
}

// Pairs the largest outputs with the largest dying inputs. The rings go with the first pair.
inline vector<Overlap> overlaps_of(const Interleaving& weave) {
    const Problem& problem = weave.problem;
    const auto& storages = problem.storages;
    if (weave.tiling.is_whole()) {
        auto source = weave.outputs.empty() ? nullopt : overwritten(problem, weave.last);
        if (!source) return {};
        return {{*source, weave.outputs[0], storages[*source].size, 0, true}};
    }
    // Every band and every slice reads from the input's first row again.
    if (weave.tiling.has_passes() || weave.sources.empty()) return {};
    vector<Int> sources = weave.sources, outputs = weave.outputs;
    std::erase_if(sources, [&](Int source) {
        return std::any_of(storages[source].readings.begin(), storages[source].readings.end(),
                           [&](auto each) {
                               return each.stage >= weave.first &&
                                      !problem.stage(each.stage).reads[each.operand].origin;
                           });
    });
    for (auto* each : {&sources, &outputs})
        sort_by(*each, [&](Int number) { return -storages[number].size; });
    vector<Overlap> found;
    for (Int n = 0; n < min(length(sources), length(outputs)); ++n) {
        const Storage& output = storages[outputs[n]];
        if (Int lead = output_lead(weave, storages[sources[n]], output); lead < output.size)
            found.push_back({sources[n], outputs[n], output.size, lead});
    }
    // An output that starts before its source leaves none of it to the rings.
    bool is_claimed = !found.empty() && found[0].source == sources[0] && found[0].lead_bytes >= 0;
    if (!sources.empty() && weave.block.size && !is_claimed)
        if (Int lead = ring_lead(weave, storages[sources[0]]); lead < weave.block.size)
            found.insert(found.begin(), {sources[0], Overlap::RINGS, weave.block.size, lead});
    return found;
}

// The SRAM of the feature maps that are alive during a cascade.
struct MapBytes {
    Int overlapped, apart;
};

inline MapBytes map_bytes(const Interleaving& weave) {
    Int apart = weave.problem.cut_bytes[weave.first] + weave.born_bytes + weave.block.size,
        saved = 0;
    vector<Overlap> overlaps = overlaps_of(weave);
    for (auto each = overlaps.begin(); each != overlaps.end();) {
        Int source = each->source;
        Saving saving(weave.problem.storages[source].size);
        for (; each != overlaps.end() && each->source == source; ++each)
            saving.add(each->size, each->lead_bytes);
        saved += saving.bytes();
    }
    return {apart - saved, apart};
}
