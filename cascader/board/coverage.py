"""Chooses small programs that between them use every combination, and tell each from the others."""

import random
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascader.backends.proven import combinations_by_step, proven_set
from cascader.board.checksums import BLANK, Checksum, checksum, written_by
from cascader.board.exercises import Exercise
from cascader.board.recipes import Ingredient, blend, ingredient
from cascader.board.specimens import specimen
from cascader.checker.bare import decoded, run_steps
from cascader.device.description import Device, Npu
from cascader.device.memory import BRICK, Memory
from cascader.device.timing import SeparateRams
from cascader.errors import CascaderError
from cascader.operators.npu import COMPARISONS, READS_ALL_CHANNELS
from cascader.program.steps import NpuStep

_ATTEMPTS = 24
_FEW = 2  # programs, in which two combinations may well meet by chance each time
_TELLING_BYTES = 4  # different values in a result, short of which it says too little


class Specimen(NamedTuple):
    exercise: Exercise  # named after the combination that it is there for
    combinations: frozenset[str]
    expected: Checksum


def proven_on(npu: Npu) -> list[str]:
    """Its family's set, less what only other sizes can do. Those of 8-bit networks come first."""
    size = f" on {npu.macs_per_cycle} MACs"
    own = [each for each in proven_set(npu) or () if each.endswith(size) or " MACs" not in each]
    if npu.traits.chooses_micro_block:
        choices = [found for each in own if each.endswith(size) and (found := ingredient(each))]
        own = [each for each in own if _is_possible(npu, each, choices)]
    return sorted(own, key=lambda each: (bool(re.search(r"uint|(int|of )(16|32|64)", each)), each))


def _is_possible(npu: Npu, combination: str, micro_blocks: list[Ingredient]) -> bool:
    """Some micro-block must be proven for it, and its block must be one that can exist."""
    if not (found := ingredient(combination)):
        return True
    usable = [each.settings["micro"] for each in micro_blocks if _agree(found, each)]
    if found.settings.get("biased"):  # two steps, which must share theirs
        loading = (each for each in micro_blocks if each.combination.startswith("rescale"))
        shared = [each.settings["micro"] for each in loading if each.settings["micro"] in usable]
        # The two smallest sizes multiply in shallow micro-blocks.
        return any(micro.depth < BRICK or npu.macs_per_cycle > 256 for micro in shared)
    block, storage = found.settings.get("block"), npu.storage
    if block == ("not whole bricks",):
        return any(micro.depth < BRICK for micro in usable)
    if block == ("in over half the accumulators",) and isinstance(storage, SeparateRams):
        fills_input_too = storage.accumulator_bytes >= 4 * storage.input_bytes
        if fills_input_too and found.settings["kind"] not in READS_ALL_CHANNELS:
            return False
    return bool(usable)


def unproven_on(npu: Npu) -> list[str]:
    """What --allow-unproven lets the planner do with 8-bit maps, and Arm's compilers do not."""
    proven, variants = proven_on(npu), []
    for each in proven:
        if found := re.fullmatch(
            r"((?!matmul)\w+ (ifm|ifm2|ofm) of 8 bits in (\w+))(, padded)?", each
        ):
            head, role, layout, padded = found.groups("")
            traits = ["tiled in height", *["transposed strides"] * (layout == "NHWC")]
            traits += ["a stride of 0"] * (layout == "NHWC" and role != "ofm")
            variants += [f"{head}, {trait}{padded}" for trait in traits]
        elif each.endswith("window, upscaled with zeros, padded"):
            variants.append(each.replace("zeros", "zeros, starting inside the map"))
        elif re.fullmatch(r"\w+ from int8 to int8", each):
            variants.append(f"{each}, with a table")
    return [each for each in variants if each not in proven]


class Coverage:
    """Each generator adds to `specimens` as it is read, so a reader can stop when flash is full."""

    def __init__(self, device: Device, most_bytes: int) -> None:
        self.specimens: list[Specimen] = []
        self._device, self._most_bytes = device, most_bytes
        self.proven = proven_on(device.npu)
        self._allowed = frozenset(self.proven)
        self._pantry = [each for each in map(ingredient, self.proven) if each]
        self._uses: Counter[str] = Counter()
        self._random = random.Random(0)

    def covering(self) -> Iterator[Specimen]:
        # Types are the most numerous, and their programs take in most of the rest.
        for combination in sorted(self.proven, key=lambda each: " from " not in each):
            if not self._uses[combination]:
                yield from self._made_for(combination, self._allowed)

    def unproven(self) -> Iterator[Specimen]:
        """With one such combination each."""
        for combination in unproven_on(self._device.npu):
            yield from self._made_for(combination, self._allowed | {combination})

    def separating(self) -> Iterator[Specimen]:
        """Programs for each combination without those that have so far always come with it.

        Otherwise one that is wrong on a board would take its companions with it.
        """
        for combination in self.proven:
            users = [
                each.combinations for each in self.specimens if combination in each.combinations
            ]
            if 0 < len(users) <= _FEW:
                companions = frozenset.intersection(*users) - {combination}
                yield from self._made_for(combination, self._allowed, companions)

    def _made_for(
        self, combination: str, allowed: Collection[str], shunned: Collection[str] = ()
    ) -> Iterator[Specimen]:
        """One, or none if no attempt succeeds."""
        if not (wanted := ingredient(combination)):
            return
        fitting = [each for each in self._pantry if _agree(wanted, each)]
        for attempt in range(2 if shunned else _ATTEMPTS):
            recipe = blend([wanted, *self._ordered(fitting, attempt, shunned)])
            try:
                found = self._rehearsed(specimen(self._device, recipe, combination), allowed)
            except (KeyError, OverflowError, CascaderError):  # these settings do not go together
                continue
            if found and combination in found.combinations:
                if shunned and found.combinations.issuperset(shunned):
                    continue
                self.specimens.append(found)
                self._uses.update(found.combinations)
                yield found
                return

    def _ordered(
        self, fitting: list[Ingredient], attempt: int, shunned: Collection[str]
    ) -> list[Ingredient]:
        """The least used first. Later attempts leave more to chance, in case those are at fault."""
        draw, ranked = self._random.random, []
        for each in fitting:
            uses = self._uses[each.combination]
            if each.is_extra and (draw() < 0.5 if attempt else uses):
                continue
            if (
                each.is_extra
                and attempt
                and ("sequence" in each.settings or each.settings.get("block"))
            ):
                continue
            rank = (uses if attempt < 3 else 0) + draw() + 1000 * (each.combination in shunned)
            ranked.append((rank, each))
        return [each for _, each in sorted(ranked, key=lambda pair: pair[0])]

    def _rehearsed(self, exercise: Exercise, allowed: Collection[str]) -> Specimen | None:
        """Runs it from its commands. None if it is too large, unproven, or says too little."""
        device, program = self._device, exercise.program
        if program.extent_bytes(device.arena) > self._most_bytes:
            return None
        used = frozenset(each for _, each in combinations_by_step(device.npu, program))
        if not used.issubset(allowed):
            return None
        regions = _regions(exercise, device)
        run_steps(device.npu, decoded(exercise.payload(device))[1], regions)
        last = program.steps[-1]
        assert isinstance(last, NpuStep)
        mask = written_by(program, [last], {last.ofm.buffer})[device.arena]
        least = 2 if last.operation.kind in COMPARISONS else _TELLING_BYTES
        if np.unique(regions[1][mask]).size < least:
            return None
        return Specimen(exercise, used, checksum(regions[1], mask))


def _agree(first: Ingredient, second: Ingredient) -> bool:
    own = first.settings
    return all(own.get(name, value) == value for name, value in second.settings.items())


def _regions(exercise: Exercise, device: Device) -> list[NDArray[np.uint8]]:
    """The constants and the arena, as the exercise finds them."""
    program = exercise.program
    memories = {
        memory: np.full(program.extent_bytes(memory), BLANK, np.uint8)
        for memory in (Memory.FLASH, device.arena)
    }
    inputs = {buffer: each.values().tobytes() for buffer, each in exercise.inputs.items()}
    for number, data in {**exercise.constants, **inputs}.items():
        buffer = program.buffers[number]
        memories[buffer.memory][buffer.offset :][: len(data)] = np.frombuffer(data, np.uint8)
    return list(memories.values())
