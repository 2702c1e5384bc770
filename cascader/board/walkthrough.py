"""The probe of a model: its plan once with a stop after each cascade, and once unbroken.

The orders are carried out here as they are written, with the checker's machine as the NPU, which
gives each checksum. A CPU operator is not run: the probe holds its result, from the reference.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cascader.backends.calls import NpuRun, npu_reads, split_runs
from cascader.backends.linking import DriverCall, Executable, link
from cascader.board.checksums import BLANK, Checksum, Comb, checksum, written_by
from cascader.board.opening import add_opening
from cascader.board.script import ProbeOp, ProbeScript, When
from cascader.board.source import Probe
from cascader.board.stops import plan_fingerprint, results_of, stopped_run, written_buffer
from cascader.checker.bare import run_payload
from cascader.checker.evaluation import raw_bytes
from cascader.checker.scaling import Array
from cascader.containers.c.actions import Verb
from cascader.containers.c.rows import RowExchange
from cascader.containers.c.self_test import SelfTest, Stimulus
from cascader.device.memory import Memory
from cascader.device.ports import port_settings
from cascader.errors import InputError, VerificationError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.rows import RowCopy
from cascader.graph.tensor import Region, Tensor
from cascader.program.kept import kept_buffers
from cascader.program.plan_file import Plan
from cascader.program.steps import COMMANDS_BUFFER, CpuStep

ReferenceValues = Callable[[], Mapping[int, Array]]  # for the self-test's inputs, by source


def model_probe(
    plan: Plan, graph: CascaderGraph, test: SelfTest, reference: ReferenceValues
) -> Probe:
    device, stopped = plan.device, stopped_run(plan)
    fast_bytes = plan.program.extent_bytes(Memory.SRAM) if device.dedicated_sram else 0
    script = ProbeScript(device, plan.program.extent_bytes(device.arena), fast_bytes)
    runs = (
        (link(graph, stopped.program, device), stopped.positions),
        (link(graph, plan.program, device), [range(len(plan.steps))]),
    )
    assert runs[0][0].constants == runs[1][0].constants
    script.constants.place(runs[0][0].constants or b"\0")
    add_opening(script, fast_bytes)
    for executable, trials in runs:
        _CascadeWalk(script, plan, executable, test, reference).through(trials)
    about = {
        "kind": "model",
        "model": plan.model.name,
        "npu": device.name,
        "system": device.system_config,
        "sram": str(plan.summary.sram_bytes),
    }
    ports = port_settings(device, resident_commands=plan.has_resident_commands)
    return Probe(script, plan_fingerprint(plan), about, ports)


class _CascadeWalk:
    """One inference."""

    def __init__(
        self,
        script: ProbeScript,
        plan: Plan,
        executable: Executable,
        test: SelfTest,
        reference: ReferenceValues,
    ) -> None:
        self.script, self.plan, self.test, self.reference = script, plan, test, reference
        self.executable, self.graph, self.program = executable, executable.graph, executable.program
        self.memory = np.zeros(script.used_bytes, np.uint8)
        self.constants = np.frombuffer(executable.constants or b"\0", np.uint8)
        self.stimuli = dict(zip(self.graph.input_tensors, test.stimuli, strict=True))
        self.read_by_npu = {buffer for step in self.program.steps for buffer in npu_reads(step)}
        self.exchanges = {
            part.op: (part.inputs[0], RowExchange(part.inputs[0], self.program.buffers))
            for part in self.graph.part_order
            if isinstance(part, RowCopy)
        }
        self.checked = 0  # the position up to which results have been

    def through(self, trials: Sequence[range]) -> None:
        runs = split_runs(self.program, self.executable.homes)
        calls, position = iter(zip(runs, self.executable.calls, strict=True)), 0
        for number, positions in enumerate(trials):
            self.script.start(When.ALWAYS)
            if number == 0:
                self._prepare()
            while position < positions.stop:
                run, call = next(calls)
                if isinstance(call, DriverCall):
                    self._call(call.payload)
                elif call.op in self.exchanges:
                    self._exchange(call)
                elif call.part is not None:
                    self._check(position)
                    self._stand_in_for(call)
                position += len(run.steps) if isinstance(run, NpuRun) else 1
            self._check(position)
            self.script.add(ProbeOp.DONE)
        self._compare_with_reference()

    def _prepare(self) -> None:
        """Nothing may be left from an earlier run, since it could hide a write that was lost."""
        self._fill(0, self.script.fast_offset, BLANK)
        if self.script.fast_bytes:
            self._fill(self.script.fast_offset, self.script.fast_bytes, BLANK)
        for buffer in kept_buffers(self.program, self.plan.device.arena, self.graph.variable_ids):
            if buffer.copy_of is None:
                assert buffer.tensor is not None
                resting = self.graph.tensor_order[buffer.tensor].resting_value
                self._fill(buffer.offset, buffer.size, resting & 0xFF)
            elif buffer.copy_of != COMMANDS_BUFFER:
                home = self.program.buffers[buffer.copy_of]
                self._load(buffer.offset, home.offset, home.size)
        for tensor, stimulus in self.stimuli.items():
            home = self.executable.homes[tensor]
            if home.memory is not Memory.STREAM:
                self._make(home.offset, stimulus, 0, stimulus.elements)

    def _fill(self, offset: int, size: int, value: int) -> None:
        self.script.add(ProbeOp.FILL, offset, size, value)
        self.memory[offset : offset + size] = value

    def _load(self, offset: int, source: int, size: int) -> None:
        self.script.add(ProbeOp.LOAD, offset, size, source)
        self.memory[offset : offset + size] = self.script.constants.data[source : source + size]

    def _make(self, offset: int, stimulus: Stimulus, first: int, count: int) -> None:
        self.script.make(offset, stimulus, first, count)
        data = raw_bytes(stimulus.values().reshape(-1)[first : first + count])
        self.memory[offset : offset + len(data)] = data

    def _call(self, payload: bytes) -> None:
        script = self.script
        copy = next((b for b in self.program.buffers if b.copy_of == COMMANDS_BUFFER), None)
        if copy and len(payload) > copy.size:
            raise InputError("The plan has no room for its probe's commands. Plan again.")
        if copy:
            script.add(ProbeOp.CALL_COPY, script.commands.place(payload), len(payload), copy.offset)
        else:
            script.call(payload)
        run_payload(payload, [self.constants, *np.split(self.memory, [script.fast_offset])])

    def _exchange(self, step: CpuStep) -> None:
        tensor, exchange = self.exchanges[step.op]
        row_bytes = tensor.size // Region.whole(tensor).shape.height
        for verb, offset, source, length in exchange.actions(step):
            if verb is Verb.SLIDE:
                self.script.add(ProbeOp.SLIDE, offset, length, source)
                self.memory[offset : offset + length] = self.memory[source : source + length].copy()
            elif verb is Verb.READ:
                row = row_bytes // tensor.element_bytes
                self._make(offset, self.stimuli[tensor], source * row, length * row)
            else:
                rows = Comb(offset, length * row_bytes)
                crc32 = zlib.crc32(self.memory[rows.addresses].tobytes())
                self.script.expect({self.plan.device.arena: Checksum((rows,), crc32)})

    def _stand_in_for(self, step: CpuStep) -> None:
        assert step.part is not None
        part = self.graph.part_order[step.part]
        for tensor, span in zip(part.output_tensors, step.writes, strict=True):
            if span.buffer in self.read_by_npu:
                home, data = self.program.buffers[span.buffer], self._value_of(tensor)
                offset = self.script.offset(home.memory, home.offset + span.offset)
                self._load(offset, self.script.constants.place(data), len(data))

    def _value_of(self, tensor: Tensor) -> bytes:
        values = self.reference()
        if tensor.source is None or tensor.source not in values:
            raise InputError(
                f"A probe takes the results of CPU operators from the reference, which has no "
                f"value for {tensor.name!r}."
            )
        return np.asarray(values[tensor.source], tensor.dtype).tobytes()

    def _check(self, stop: int) -> None:
        positions, steps = range(self.checked, stop), self.program.steps
        on_npu = [step for n in positions if not isinstance(step := steps[n], CpuStep)]
        masks = written_by(self.program, on_npu, results_of(self.plan, steps, positions))
        self.script.expect(
            {
                memory: checksum(self.memory[self.script.offset(memory, 0) :], mask)
                for memory, mask in masks.items()
                if mask.any()
            }
        )
        self.checked = stop

    def _compare_with_reference(self) -> None:
        by_npu = set(map(written_buffer, self.program.steps))
        for tensor, answer in zip(self.graph.output_tensors, self.test.answers, strict=True):
            home = self.executable.homes.get(tensor)
            if home and home.id in by_npu and answer.crc32 is not None:
                data = self.memory[home.offset : home.offset + answer.size]
                if zlib.crc32(data.tobytes()) != answer.crc32:
                    raise VerificationError(
                        f"The probe's output {tensor.name!r} is not the reference's."
                    )
