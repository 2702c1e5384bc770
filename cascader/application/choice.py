"""Chooses one variant of each model together: for each size of SRAM, the least load on the NPU.

Models are taken in order of urgency. Once the variants of the more urgent ones are settled, so is
how long each of them can be kept waiting. That settles who must interrupt the next model, and how
short its calls must be: no interruption is allowed that no deadline needs, since each costs SRAM.
So the only search is over variants. It extends every promising prefix by every variant of the next
model, and is exhaustive until that would be more than `Rules.most_pairs`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascader.application.fronts import thinned, undominated
from cascader.application.response import NEVER, responses, tolerances
from cascader.integers import Ints

_FEW_VARIANTS = 40  # judging a prefix costs as much as pairing it with so many


class Variant(NamedTuple):
    """One way to run a model. Times are cycles, and all but the first include the margin."""

    npu_cycles: int
    turn_cycles: int
    least_call_cycles: int  # its turn cannot be cut into shorter calls
    scratch_bytes: int
    kept_bytes: int  # its own for good: state and residents
    flash_bytes: int
    cutting_cycles: int = 0  # what cutting was found to add to its turn, beyond the calls


class Workload(NamedTuple):
    period: int
    deadline: int  # NEVER for none
    variants: Sequence[Variant]


class Rules(NamedTuple):
    call_cycles: int  # what one more call of the driver adds to a turn
    sram_bytes: int = NEVER
    flash_bytes: int = NEVER
    may_interrupt: bool = True
    stacks: bool = True  # an interrupter's scratch lies beside that of the model it interrupts
    most_pairs: int = 150_000


class Selection(NamedTuple):
    """Tuples have an entry for each model."""

    variants: tuple[int, ...]
    interrupters: tuple[int, ...]  # as in `Turn`
    longest_calls: tuple[int, ...]  # that the more urgent models can bear; NEVER if it is not cut
    turn_cycles: tuple[int, ...]
    sram_bytes: int
    flash_bytes: int
    load: float


class _Prefixes(NamedTuple):
    """A row for each choice of the first few models' variants, and a column for each model."""

    variants: Ints
    interrupters: Ints
    turns: Ints
    tolerances: Ints
    heights: Ints  # the scratch that the models up to this one need together
    kept: Ints  # these three have no columns
    flash: Ints
    load: NDArray[np.float64]


def front(demands: Sequence[Workload], rules: Rules) -> list[Selection]:
    """Those that meet every deadline and limit: SRAM rising and load falling."""
    if not all(demand.variants for demand in demands):
        return []
    empty, zero = np.zeros((1, 0), np.int64), np.zeros(1, np.int64)
    prefixes = _Prefixes(empty, empty, empty, empty, empty, zero, zero, np.zeros(1))
    for count in range(1, len(demands) + 1):
        if not len(prefixes.load):
            return []
        prefixes = _Extension(prefixes, demands, count, rules).promising()
    return [_selection(prefixes, row) for row in range(len(prefixes.load))]


def _selection(chosen: _Prefixes, row: int) -> Selection:
    interrupters = chosen.interrupters[row].tolist()
    bearable = np.minimum.accumulate([NEVER, *chosen.tolerances[row, :-1]]).tolist()
    return Selection(
        tuple(chosen.variants[row].tolist()),
        tuple(interrupters),
        tuple(most if cut else NEVER for most, cut in zip(bearable, interrupters, strict=True)),
        tuple(chosen.turns[row].tolist()),
        int(chosen.kept[row] + chosen.heights[row, -1]),
        int(chosen.flash[row]),
        float(chosen.load[row]),
    )


class _Extension:
    """Every prefix, in a row, with every variant of one more model, in a column."""

    def __init__(
        self, prefixes: _Prefixes, demands: Sequence[Workload], count: int, rules: Rules
    ) -> None:
        self.prefixes, self.rules, self.demand = prefixes, rules, demands[count - 1]
        self.periods = np.array([each.period for each in demands[:count]])
        self.deadlines = np.array([each.deadline for each in demands[:count]])
        self.later = demands[count:]
        table = np.array(self.demand.variants)
        self.order = np.argsort(table[:, Variant._fields.index("turn_cycles")], kind="stable")
        npu, whole, least_call, scratch, kept, flash, self.cutting = table[self.order].T

        # Whoever is more urgent than an interrupter is one too.
        from_here = np.minimum.accumulate(prefixes.tolerances[:, ::-1], axis=1)
        self.interrupters = (from_here[:, :, None] < whole).sum(axis=1)
        bearable = prefixes.tolerances.min(axis=1, initial=NEVER)[:, None]
        self.cuts = (whole - rules.call_cycles - 1) // np.maximum(bearable - rules.call_cycles, 1)
        self.cuts[self.interrupters == 0] = 0
        self.turns = whole + self.cuts * rules.call_cycles

        heights = np.pad(prefixes.heights, ((0, 0), (1, 0)))
        beside = np.take_along_axis(heights, self.interrupters, axis=1) * rules.stacks
        self.height = np.maximum(heights[:, -1:], scratch + beside)
        self.kept, self.flash = prefixes.kept[:, None] + kept, prefixes.flash[:, None] + flash
        self.load = prefixes.load[:, None] + npu / self.demand.period
        can_be_cut = (least_call <= bearable) & rules.may_interrupt
        self.is_possible = ((self.interrupters == 0) | can_be_cut) & self._leaves_room()

    def promising(self) -> _Prefixes:
        candidates = np.flatnonzero(self.is_possible & self._is_fast_enough())
        while True:
            picked = self._thinned(candidates) if self.later else self._best(candidates)
            extended = self._extended(picked)
            late = picked[extended.tolerances[:, -1] < 0]
            if not len(late):
                return extended
            candidates = np.setdiff1d(candidates, late, assume_unique=True)

    def _leaves_room(self) -> NDArray[np.bool_]:
        later = [Variant(*np.min(each.variants, axis=0)) for each in self.later]
        scratch = max((each.scratch_bytes for each in later), default=0)
        sram = self.kept + sum(each.kept_bytes for each in later) + np.maximum(self.height, scratch)
        flash = self.flash + sum(each.flash_bytes for each in later)
        return np.asarray((sram <= self.rules.sram_bytes) & (flash <= self.rules.flash_bytes))

    def _is_fast_enough(self) -> NDArray[np.bool_]:
        """Bisects each row: where a variant is late, so is every slower one."""
        count, width = self.turns.shape
        low, high = np.full(count, width * (self.demand.deadline == NEVER)), np.full(count, width)
        while len(rows := np.flatnonzero(low < high)):
            middle = (low[rows] + high[rows]) // 2
            costs = np.column_stack([self.prefixes.turns[rows], self.turns[rows, middle]])
            turn = costs, self.periods, self.interrupters[rows, middle], np.zeros_like(rows)
            meets = responses(*turn, self.demand.deadline) <= self.demand.deadline
            low[rows[meets]], high[rows[~meets]] = middle[meets] + 1, middle[~meets]
        return np.arange(width) < low[:, None]

    def _best(self, candidates: Ints) -> Ints:
        sram = self.kept.flat[candidates] + self.height.flat[candidates]
        return candidates[undominated(sram, self.load.flat[candidates])]

    def _thinned(self, candidates: Ints) -> Ints:
        """The least busy for their bytes, the smallest for their haste, and so on."""
        most = self.rules.most_pairs // max(len(self.later[0].variants), _FEW_VARIANTS) // 2
        if len(candidates) <= 2 * most:
            return candidates
        kept, height, flash, load = (
            each.flat[candidates] for each in (self.kept, self.height, self.flash, self.load)
        )
        before = (self.prefixes.turns / self.deadlines[:-1]).sum(axis=1)
        lateness = (before[:, None] + self.turns / self.demand.deadline).flat[candidates]
        kinds = [thinned(kept, height, load, most), thinned(lateness, height, kept, most // 2)]
        # Scratch that hides under another model's still counts if it must lie beside a later one.
        longest = max(variant.turn_cycles for each in self.later for variant in each.variants)
        for model in np.flatnonzero(self.prefixes.tolerances.min(axis=0) < longest):
            beside = self.prefixes.heights[candidates // len(self.order), model]
            kinds += [thinned(kept + beside, height, load, most // 2)]
        flash_to_come = sum(max(v.flash_bytes for v in each.variants) for each in self.later)
        if flash.max() + flash_to_come > self.rules.flash_bytes:
            kinds += [thinned(kept + height, load, flash, most)]
            kinds += [thinned(kept + height, flash, load, most)]
        return candidates[np.unique(np.concatenate(kinds))]

    def _extended(self, picked: Ints) -> _Prefixes:
        rows, columns = np.unravel_index(picked, self.turns.shape)
        old, interrupters = self.prefixes, self.interrupters.flat[picked]
        turn = self.turns.flat[picked] + self.cutting[columns] * (interrupters > 0)
        turns = np.column_stack([old.turns[rows], turn])
        tolerance = np.full(len(picked), NEVER)
        if self.demand.deadline < NEVER:
            tolerance = tolerances(turns, self.periods, interrupters, self.demand.deadline)
        return _Prefixes(
            np.column_stack([old.variants[rows], self.order[columns]]),
            np.column_stack([old.interrupters[rows], interrupters]),
            turns,
            np.column_stack([old.tolerances[rows], tolerance]),
            np.column_stack([old.heights[rows], self.height.flat[picked]]),
            self.kept.flat[picked],
            self.flash.flat[picked],
            self.load.flat[picked],
        )
