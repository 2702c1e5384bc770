// Candidates near one that a budget has chosen, to use the SRAM that it leaves over.
//
// They are too many for the catalogue: stripes whose height differs from stage to stage, and other
// sets of buffered weights.
#pragma once

#include "catalogue.hpp"

class Refinement {
public:
    explicit Refinement(const Problem& problem) : problem_(problem), pricer_(problem) {}

    const Candidates& near(const Cascade& cascade) {
        Cascade plain{cascade.first, cascade.last, cascade.tiling, cascade.buffered};
        return known_.at(key_of({plain}), [&] {
            Candidates found;
            if (plain.first == plain.last) return found;
            add_other_weights(found, plain);
            if (plain.tiling.height) {
                plain.tiling.recompute =
                    false;  // with the right heights, rolling may be the better after all
                add_mixed_heights(found, plain);
            }
            // With one more stage, the thinnest stripes may have room to grow.
            if (plain.first && plain.tiling.height == 1 && plain.tiling.heights.empty())
                add_mixed_heights(found, {plain.first - 1, plain.last, plain.tiling});
            return found;
        });
    }

private:
    const Problem& problem_;
    Pricer pricer_;
    Memo<Candidates> known_;

    // With one more or one fewer, and with ever more in two orders of preference.
    void add_other_weights(Candidates& found, const Cascade& cascade) {
        pricer_.become(cascade.stretch());
        Subset own = pricer_.subset_of(cascade.buffered);
        vector<Subset> subsets = {own};
        auto add = [&](Subset subset) {
            if (!contains(subsets, subset))
                subsets.push_back(subset), found.push_back(pricer_.candidate(subset));
        };
        for (double shown_share : {0, 1}) {
            Subset growing;
            for (auto gain : pricer_.gains(shown_share))
                add(Subset(own).flip(gain.back)), add(growing.set(gain.back));
        }
    }

    // From its own heights, and from half of them. Those leave room for wider bands.
    void add_mixed_heights(Candidates& found, Cascade cascade) {
        if (!pricer_.become(cascade.stretch())) return;

        vector<Int> own;
        for (Int back = 0; back <= cascade.last - cascade.first; ++back)
            own.push_back(cascade.tiling.rows_of(back));
        vector<Int> halved = own;
        for (Int& rows : halved) rows = (rows + 1) / 2;
        cascade.tiling.heights = own, add_ever_taller(found, cascade),
        add_taller_runs(found, cascade);
        if (halved == own) return;
        cascade.tiling.heights = halved, add_ever_taller(found, cascade);
        for (Int bands : band_counts_for(problem_, cascade.last))
            if (1 < bands && bands < cascade.tiling.bands &&
                3 * bands >= 2 * cascade.tiling.bands) {
                Cascade wider = cascade;
                wider.tiling.bands = bands, add_ever_taller(found, wider);
            }
    }

    // Doubles the stripes of one stage, or of it and all before it.
    void add_taller_runs(Candidates& found, const Cascade& cascade) {
        constexpr Int MOST_STAGES = 12;
        Int count = length(cascade.tiling.heights);
        if (count > MOST_STAGES * problem_.effort) return;
        for (Int start = 0; start < count; ++start)
            for (Int stop : std::set{start + 1, count}) {
                Cascade taller = cascade;
                for (Int back = start; back < stop; ++back)
                    if (Int& rows = taller.tiling.heights[back];
                        rows < problem_.stage(cascade.last - back).shape().height)
                        rows *= 2;
                if (taller != cascade) add_with_fewer_weights(found, taller);
            }
    }

    // Doubles one stage's stripes after another, best value first.
    void add_ever_taller(Candidates& found, Cascade cascade) {
        auto& heights = cascade.tiling.heights;
        if (!pricer_.become(cascade.stretch())) return;
        for (Int round = 0; round < 2 * length(heights); ++round) {
            Int best = 0;
            double most = 0;
            for (Int index = cascade.first; index <= cascade.last; ++index)
                if (double worth = worth_of_doubling(cascade, index); worth > most)
                    most = worth, best = index;
            if (!most) return;
            heights[cascade.last - best] *= 2;
            if (!add_with_fewer_weights(found, cascade)) return;
        }
    }

    // As it is, and with no weights in the SRAM, which taller stripes may put to better use.
    bool add_with_fewer_weights(Candidates& found, const Cascade& cascade) {
        if (!pricer_.become(cascade.stretch())) return false;
        found.push_back(pricer_.candidate(pricer_.subset_of(cascade.buffered)));
        if (!cascade.buffered.empty()) found.push_back(pricer_.candidate(0));
        return true;
    }

    // Roughly, the cycles that it saves for each byte that it takes.
    double worth_of_doubling(const Cascade& cascade, Int index) {
        const Stage& stage = problem_.stage(index);
        Int rows = cascade.tiling.rows_of(cascade.last - index), height = stage.shape().height;
        BlockChoices* choices = pricer_.choices(index, cascade.buffers(index));
        if (!choices || rows >= height) return 0;
        auto cycles_in = [&](Int own) {
            Shape shape = largest_step(pricer_.weave, index);
            shape.height = min(own, height);
            const Block& block = choices->best(shape);
            return (block.cycles - head_start(block.pace, block.pace, 1) / 2) / shape.height;
        };
        Int more_bytes =
            bytes_around(cascade, index, 2 * rows) - bytes_around(cascade, index, rows);
        return (cycles_in(rows) - cycles_in(2 * rows)) * height / max<Int>(more_bytes, 1);
    }

    // The rows that wait before and after a stage, beyond those that windows share.
    Int bytes_around(const Cascade& cascade, Int index, Int rows) const {
        auto rows_of = [&](Int stage) {
            return cascade.first <= stage && stage <= cascade.last
                       ? cascade.tiling.rows_of(cascade.last - stage)
                       : 0;
        };
        auto stride_of = [&](Int stage) {
            return problem_.stage(stage).reaches.empty()
                       ? 1
                       : max<Int>(problem_.stage(stage).reaches[0].rows.stride, 1);
        };
        // Between a stage that makes rows in one number and a stage that takes them in another.
        auto waiting = [](Int made, Int taken) { return made + taken - std::gcd(made, taken); };
        Int total = 0, taken = 1;
        for (const Access& read : problem_.stage(index).reads) {
            Int made = 0;
            for (Int writer : problem_.storage(read).writers) made = max(made, rows_of(writer));
            if (made)
                total += waiting(made, rows * stride_of(index)) * problem_.storage(read).row_bytes;
        }
        for (auto reading : problem_.written(index).readings)
            taken = max(taken, rows_of(reading.stage) * stride_of(reading.stage));
        return total + waiting(rows, taken) * problem_.written(index).row_bytes;
    }
};
