"""Seeded faults in a model's weights, commands and arena, and the first cascade that each affects.

That cascade is found without the probe's checksums: the faulty run is set beside a sound one, and a
cascade is affected if a feature map that the plan hands on from it holds anything else afterwards.
"""

import numpy as np

import cascader
from cascader.board.opening import OPENING_TRIALS
from cascader.checker.arenas import Arenas
from cascader.checker.bare import run_steps
from cascader.device.memory import Memory
from cascader.operators.npu import ELEMENT_BYTES
from cascader.program.steps import NpuStep
from tests.support.stand_in import StandIn, built

KINDS = ("weights", "commands", "arena")
_WRAPPER_BYTES = 32  # of a payload, before its commands
_ATTEMPTS = 100
_STOPPED = "the NPU stopped"


class FaultyRuns:
    def __init__(self, model, folder, device, **options):
        self.plan = cascader.probe(model, device, folder / "probe.c", verify=False, **options).plan
        self._probe = built(folder / "probe.c", self.plan.device.npu.family)
        self._log, self._handed_on = folder / "faulty.log", _handed_on(self.plan)
        self._sound = self._run(None, 0, 0, 0)

    def harmful(self, kind, random):
        """The log of a run with a fault that changes an output, and the first cascade affected."""
        cascades = range(len(self.plan.cascades))
        for _ in range(_ATTEMPTS):
            results = self._run(kind, random.choice(cascades), random.random(), random.randrange(8))
            changed = [n for n in cascades if results[n] != self._sound[n]]
            if changed and (changed[-1] == cascades[-1] or results[changed[0]] == _STOPPED):
                return self._log, changed[0]
        raise AssertionError(f"No fault in the {kind} changes an output.")

    def _run(self, kind, victim, place, bit):
        """Flips a bit, so far through what there is of `kind`: in the weights for good, in the
        commands of the `victim`, or in what that cascade finds in memory."""
        plan, board, results = self.plan, StandIn(self.plan.device), {}
        memories = {Memory.SRAM: 2, plan.device.arena: 1}

        def fetch(payload):
            cascade, data = board.trial - OPENING_TRIALS, bytearray(payload)
            results[cascade] = _STOPPED
            if kind == "commands" and cascade == victim:
                data[_WRAPPER_BYTES + int(place * (len(data) - _WRAPPER_BYTES))] ^= 1 << bit
            return bytes(data)

        def npu(own, steps, regions):
            cascade = board.trial - OPENING_TRIALS
            if not 0 <= cascade < len(plan.cascades):
                return  # the unbroken run would only double the time
            if kind == "weights":
                regions[0][int(place * len(regions[0]))] ^= 1 << bit
            if kind == "arena" and cascade == victim and victim:
                memory, addresses = self._handed_on[victim - 1][0]
                regions[memories[memory]][addresses[int(place * len(addresses))]] ^= 1 << bit
            run_steps(own, steps, regions)
            handed_on = self._handed_on[cascade]
            results[cascade] = [regions[memories[m]][at].tobytes() for m, at in handed_on]

        board.fetch, board.npu = fetch, npu
        self._log.write_text(board.log(self._probe))
        return results


def _handed_on(plan):
    """For each cascade, the memory and the addresses of each map that it writes for later ones."""
    cascade_of = {part: n for n, cascade in enumerate(plan.cascades) for part in cascade.parts}
    kernels = [step for step in plan.steps if isinstance(step, NpuStep)]
    last_read = {each.buffer: cascade_of[step.part] for step in kernels for each in step.inputs}
    arenas = Arenas(plan.buffers, {memory: plan.program.extent_bytes(memory) for memory in Memory})
    written = [{} for _ in plan.cascades]
    for step in kernels:
        cascade, buffer = cascade_of[step.part], step.ofm.buffer
        if last_read.get(buffer, len(plan.cascades)) > cascade:
            memory = plan.buffers[buffer].memory
            box = arenas.box(step.ofm, ELEMENT_BYTES[step.ofm_dtype])
            written[cascade].setdefault(memory, []).append(
                box.addresses.ravel() - arenas.bases[memory]
            )
    return [[(memory, np.concatenate(at)) for memory, at in own.items()] for own in written]
