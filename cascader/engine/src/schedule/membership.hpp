// Which stages a cascade may take in, and which of them compute shared rows again.
//
// The answers depend on the kind of tiling, but on neither its height nor its number of bands. Each
// is for stage `index`, in a cascade that already runs from the next stage to `last`.
#pragma once

#include "problem.hpp"

// Whether each stripe of a stage is all that one stripe of its readers needs.
enum class Refill {
    Never,
    IfUnpadded,  // which takes less SRAM than a ring that is padded to bricks
    Always
};

class Membership {
public:
    Membership(const Problem& problem, Int index, Int last, const Tiling& tiling)
        : problem_(problem),
          stage_(problem.stage(index)),
          index_(index),
          last_(last),
          tiling_(tiling) {
        if (stage_.writes.empty()) return;
        for (auto reading : storage().readings)
            if (index < reading.stage && reading.stage <= last) ++readers_, reader_ = reading;
    }

    bool is_admitted() const {
        if (!stage_.workload && (tiling_.is_whole() || tiling_.upward || !stage_.divisible))
            return false;
        if (index_ == last_ && tiling_.is_whole()) return true;
        if (tiling_.height && !stage_.can_cut(&Reaches::rows, stage_.shape().height)) return false;
        if (tiling_.bands > 1 && !stage_.can_cut(&Reaches::columns, stage_.shape().width))
            return false;
        // The channels of a product follow the columns of its second input.
        if (tiling_.depth && stage_.is(Kind::Matmul)) return false;
        if ((stage_.in_order && tiling_.has_passes()) || (tiling_.upward && stage_.quantum > 1))
            return false;
        if (sees_rewritten_variable()) return false;
        if (index_ == last_) return true;
        if (storage().is_variable || (readers_ && !storage().stripable)) return false;
        // Without a shared order of rows, only the last stage can tile a tensor that others keep.
        return !(tiling_.recompute || tiling_.has_passes()) || follows();
    }

    bool forks() const {
        return index_ < last_ &&
               (readers_ != 1 || storage().last > last_ || storage().writers.size() > 1);
    }

    Refill refill() const {
        if (!readers_ || tiling_.recompute || !tiling_.height)
            return readers_ && tiling_.recompute ? Refill::Always : Refill::Never;
        // A Part that makes each row once slides its window, and so computes nothing twice.
        if (readers_ > 1 || (tiling_.rolls_only && !stage_.in_order)) return Refill::Never;
        const auto& seam = storage().seam;
        if ((seam && seam->layout == storage().layout) || !follows()) return Refill::Never;
        if (!seam) return Refill::Always;
        // The rows that are computed twice must in turn be kept of the stage's own inputs.
        Int halo = reach_of(reader_).rows.halo(), kept = 0;
        Int padding = storage().pitch_bytes(storage().shape, seam->layout) - storage().row_bytes;
        for (Int operand = 0; operand < length(stage_.reads); ++operand)
            kept += problem_.storage(stage_.reads[operand]).row_bytes *
                    stage_.reaches[operand].rows.stride;
        return padding * (halo + 1) > kept * halo ? Refill::IfUnpadded : Refill::Never;
    }

private:
    const Problem& problem_;
    const Stage& stage_;
    Int index_, last_;
    const Tiling& tiling_;
    Int readers_ = 0;
    Storage::Reading reader_ = {};

    const Storage& storage() const { return problem_.written(index_); }
    const Reaches& reach_of(Storage::Reading reading) const {
        return problem_.stage(reading.stage).reaches[reading.operand];
    }

    // Interleaving would change what the stage sees of it.
    bool sees_rewritten_variable() const {
        for (const Access& read : stage_.reads)
            if (problem_.storage(read).is_variable)
                for (Int writer : problem_.storage(read).writers)
                    if (index_ <= writer && writer <= last_) return true;
        return false;
    }

    // Whether the stage's output exists only to be read in the same band or slice.
    bool follows() const {
        const Storage& own = storage();
        if (own.last > last_ || !own.is_private || !readers_) return false;
        if (own.writers.size() > 1 || stage_.shape().elements() != own.shape.elements())
            return false;
        if (tiling_.has_passes() && !own.boxed) return false;
        if (!tiling_.depth) return true;
        return own.shape.depth == problem_.stage(last_).shape().depth &&
               std::all_of(own.readings.begin(), own.readings.end(), [&](auto each) {
                   return reach_of(each).channels.stride == 1 &&
                          problem_.stage(each.stage).reads[each.operand].shape == own.shape;
               });
    }
};
