"""Verifies a compiled model, ours or Vela's, against the model that it came from."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import reduce

import numpy as np
from msgspec.structs import replace

from cascader.checker.arenas import check_replayable
from cascader.checker.channels import ModelChannels
from cascader.checker.compiled_replay import CompiledReplay
from cascader.checker.cpu_operators import CpuOperators
from cascader.checker.expectations import describe_mismatch, greatest_difference
from cascader.checker.findings import (
    HARDWARE_RULES,
    NOT_ON_A_BOARD,
    STALLED,
    Difference,
    Endless,
    Verification,
    quoted,
)
from cascader.checker.machine import Progress
from cascader.checker.referee import Referee, random_values
from cascader.checker.runtime_rules import RUNTIME_RULES, runtime_faults
from cascader.checker.scaling import CURVES, Array
from cascader.checker.tracing import Departure, Trace
from cascader.checker.unproven import checked_as_proven, unproven_in
from cascader.containers.compiled import PROVEN_DESCRIPTION, CompiledModel
from cascader.device.config import as_device
from cascader.device.description import Device
from cascader.errors import InputError, VerificationError
from cascader.files import StrPath
from cascader.frontends.front_end import SEED, NoReference, Port, Reference, Tensors
from cascader.frontends.loader import front_end_of
from cascader.frontends.tflite.litert import LiteRt
from cascader.frontends.tflite.model import decode_model
from cascader.operators.geometry import Extents
from cascader.options import ReadOptions
from cascader.program.steps import NpuStep

_STATEFUL_INFERENCES = 3
_MOST_WARNINGS = 3
# Noise at full scale saturates many classifiers, whose outputs then hide what went before.
_QUIETER_AMPLITUDES = (1 / 4, 1 / 16, 1 / 64)
# Even noise seldom turns a condition on a sum, so further inputs lean to one end or the other.
_LEANS = (-8, 8, 0, -2, 2, 0)
_AS_WRITTEN = ReadOptions()
_OTHER_ENDS = (
    "The compiled model has other inputs or outputs than the model. Name the model that it was "
    "compiled from, and give the --inputs, --outputs and --integer-io that it was compiled with."
)


def verify_compiled(
    model: StrPath,
    compiled: CompiledModel,
    *,
    options: ReadOptions = _AS_WRITTEN,
    tolerance: int = 0,
    progress: Progress | None = None,
    allow_unproven: bool = False,
) -> Verification:
    """Unless `options` give them, the compiled model says what shapes its inputs have."""
    if not compiled.is_placed:
        raise VerificationError(
            "The compiled model's OfflineMemoryAllocation metadata is missing or stale, so it does "
            "not say where its inputs and outputs lie. Vela leaves it so when the original model "
            "has such metadata: remove that, and compile again."
        )
    results = (step.ofm.shape for step in compiled.program.steps if isinstance(step, NpuStep))
    ends = (compiled.tensors[index].shape for index in (*compiled.inputs, *compiled.outputs))
    check_replayable((*ends, *results))
    device = as_device(compiled.npu)
    original = front_end_of(model, device, options).reference()
    if not compiled.is_typed:
        compiled = _typed_like(original, compiled)
    if not options.input_shapes and (shapes := _other_shapes(original, compiled)):
        original = front_end_of(model, device, replace(options, input_shapes=shapes)).reference()
    faults = _judged(compiled, runtime_faults(compiled))
    with closing(_Proof(original, compiled, device, tolerance)) as proof:
        for _ in range(_STATEFUL_INFERENCES if proof.is_stateful else 1):
            proof.infer(progress)
        for amplitude in _QUIETER_AMPLITUDES:
            if proof.is_in_doubt:
                proof.infer(progress, amplitude)
        for lean in _LEANS:
            if proof.unvisited and proof.refusal != STALLED:
                proof.infer(progress, lean=lean)
    faults += _judged(compiled, proof.runtime_faults())
    # Whatever Vela writes is what Arm's compilers emit, whether or not we have collected it.
    by_arm = compiled.description.startswith("Vela")
    claimed = compiled.description == PROVEN_DESCRIPTION and not allow_unproven
    unproven = () if by_arm else unproven_in(proof.replay, must_be_none=claimed)
    return Verification(
        steps=len(compiled.program.steps),
        reference=None if proof.refusal else proof.referee.reference.name,
        checked=(
            *proof.checked(),
            *(() if by_arm else checked_as_proven(device.npu, unproven)),
            *[RUNTIME_RULES] * (compiled.is_sealed is not None and not faults),
        ),
        not_checked=tuple(proof.not_checked()),
        differences=tuple(proof.differences.values()),
        refusal=proof.refusal,
        warnings=faults,
        unproven=unproven,
    )


def _typed_like(original: Reference, compiled: CompiledModel) -> CompiledModel:
    """With the model's own shapes and types for its inputs and outputs, whose sizes must agree."""
    if len(compiled.operators) > 1:
        raise InputError(
            f"The program has {len(compiled.operators)} delegates, and a model is only one of them."
            " CascaderPartitioner verifies each as it compiles it."
        )
    ports, indices = [*original.inputs, *original.outputs], [*compiled.inputs, *compiled.outputs]
    sizes = [math.prod(port.shape) * np.dtype(port.dtype).itemsize for port in ports]
    if sizes != [compiled.tensors[index].span.length for index in indices]:
        raise InputError(_OTHER_ENDS)
    tensors = list(compiled.tensors)
    for port, index in zip(ports, indices, strict=True):
        tensors[index] = tensors[index]._replace(name=port.name, shape=port.shape, dtype=port.dtype)
    return replace(compiled, tensors=tuple(tensors))


def _resting_values(compiled: CompiledModel) -> dict[int, int]:
    """What each variable holds before the first inference, by its index."""
    stated = {i: t.resting for i, t in enumerate(compiled.tensors) if t.is_variable}
    known = {index: value for index, value in stated.items() if value is not None}
    if known != stated:
        raise InputError(
            "The file's variables start at their zero points, which Vela pickles and Cascader "
            "never loads. Have Vela write a .tflite, and verify that."
        )
    return known


def _judged(compiled: CompiledModel, faults: Iterator[str]) -> tuple[str, ...]:
    """A file that claims to keep the runtimes' rules fails by them. Of others they are warnings."""
    found = () if compiled.is_sealed is None else (*dict.fromkeys(faults),)[:_MOST_WARNINGS]
    if found and compiled.is_sealed:
        raise VerificationError(found[0])
    return found


def _other_shapes(original: Reference, compiled: CompiledModel) -> tuple[tuple[str, Extents], ...]:
    """As --input-shape would give them, if the model was compiled with that."""
    ports, shapes = original.inputs, [compiled.tensors[i].shape for i in compiled.inputs]
    if [len(p.shape) for p in ports] != [*map(len, shapes)] or [p.shape for p in ports] == shapes:
        return ()
    return tuple((p.name if ports[1:] else "", s) for p, s in zip(ports, shapes, strict=True))


class _Proof:
    def __init__(
        self, original: Reference, compiled: CompiledModel, device: Device, tolerance: int
    ) -> None:
        self._original, self._compiled, self._tolerance = original, compiled, tolerance
        self._random = np.random.default_rng(SEED)
        self._twins = _twins(original, compiled)
        self._channels = ModelChannels(original.whole or original.graph)
        self.refusal: str | None = None
        self.differences: dict[int, Difference] = {}
        self._on_cpu = sum(not operator.on_npu for operator in compiled.all_operators)
        resting = _resting_values(compiled)
        self.is_stateful = bool(resting) or any(t.dtype == "resource" for t in compiled.tensors)
        self.is_in_doubt = False  # the outputs agree, but an inner tensor was not found
        self._inferences = 0
        self.referee, self._cpu = Referee(original), CpuOperators(compiled, self.is_stateful)
        self.replay = CompiledReplay(device.npu, compiled, self._cpu, self._channels, resting)

    def close(self) -> None:
        self.referee.close()
        self._cpu.close()

    @property
    def unvisited(self) -> int:
        """The steps that every inference so far has branched past."""
        return len(self._compiled.program.steps) - len(self.replay.visited)

    def _noise(self, index: int, port: Port, amplitude: float, lean: int) -> Array:
        """Each element is the greatest of `lean` draws, or if that is negative the least."""
        shape = self._compiled.tensors[index].shape
        draws = (
            random_values(shape, port.dtype, self._random, port.bounds)
            for _ in range(abs(lean) or 1)
        )
        values: Array = np.asarray(reduce(np.maximum if lean > 0 else np.minimum, draws))
        graph = self._original.graph
        quantization = graph.tensors[port.source].quantization if graph else None
        if quantization is None or amplitude == 1 or port.bounds:
            return values
        steps = values.astype(np.float64) - quantization.zero_point
        return np.asarray(np.rint(steps * amplitude) + quantization.zero_point, port.dtype)

    def _reference(self) -> Tensors:
        """Of the inference that was started. Empty if there is none, and `refusal` says why."""
        if self.refusal:
            return {}
        try:
            reference = self.referee.result()
            if self._on_cpu:
                twins = {i: reference[t] for i, t in self._twins.items() if t in reference}
                self._cpu.expect(self.referee.reference, twins)
        except NoReference as error:
            self.refusal = str(error)
            self._cpu.close()
            return {}
        return reference

    def infer(self, progress: Progress | None, amplitude: float = 1, lean: int = 0) -> None:
        ports = zip(self._compiled.inputs, self._original.inputs, strict=True)
        inputs = [self._noise(index, port, amplitude, lean) for index, port in ports]
        self._inferences, self.is_in_doubt = self._inferences + 1, False
        self.replay.trace = Trace()
        if not self.refusal:
            sources = (port.source for port in self._original.inputs)
            self.referee.start(dict(zip(sources, inputs, strict=True)))
        # The reference runs beside the replay, unless the CPU's operators need it first.
        reference = self._reference() if self._on_cpu else None
        try:
            results = self.replay.infer(inputs, progress)
        except Endless:
            if reference and self._compiled.callees:
                raise
            self.refusal = STALLED
            return
        reference = self._reference() if reference is None else reference
        if self.refusal:
            return
        for index, found in results.items():
            wanted = reference.get(self._twins.get(index, -1))
            if wanted is not None and wanted.nbytes == found.nbytes:
                self._compare(index, found, wanted.reshape(found.shape), reference)
            elif index in self._compiled.outputs:
                name = quoted(self._compiled.tensors[index].name)
                raise VerificationError(f"Output {name} has another size than the model's.")
        if not self.differences:
            self._check_inside(reference)

    def _compare(
        self, index: int, found: Array, wanted: Array, values: Mapping[int, Array]
    ) -> None:
        if found.tobytes() == wanted.tobytes():
            return
        name, greatest = self._compiled.tensors[index].name, greatest_difference(found, wanted)
        earlier = self.differences.get(index) or Difference(name, 0, self._departure(values))
        if not 0 < greatest <= self._tolerance:
            mismatch = describe_mismatch(found, wanted)
            raise VerificationError(
                f"Tensor {quoted(name)} is not the reference's: {mismatch}; {earlier.reason}."
            )
        self.differences[index] = earlier._replace(greatest=max(greatest, earlier.greatest))

    def _departures(self, reference: Mapping[int, Array]) -> Iterator[Departure]:
        graph = self._original.graph
        return self.replay.trace.departures(graph, reference) if graph else iter(())

    def _departure(self, reference: Mapping[int, Array]) -> str:
        if first := next(self._departures(reference), None):
            return (
                f"the first result that no step reproduces is {quoted(first.name)}, of {first.code}"
            )
        return "it was not traced to one operator"

    def _check_inside(self, reference: Mapping[int, Array]) -> None:
        """A classifier's few saturated scores can hide a fault in an early layer."""
        for each in self._departures(reference):
            self.is_in_doubt |= each.is_doubtful
            if each.is_damage:
                raise VerificationError(
                    f"Tensor {quoted(each.name)} ({each.code}) is only partly the reference's, "
                    "although the outputs agree on this input: a step computes some of it wrongly."
                )

    def runtime_faults(self) -> Iterator[str]:
        if (position := self.replay.reads_lent_memory) is not None:
            yield (
                f"Step {position} reads what an earlier `ethos-u` operator left in fast memory, "
                "which the driver lends to other models in between."
            )

    def checked(self) -> Iterator[str]:
        yield "Every NPU step was computed from its registers and its decoded weights."
        if not self.refusal:
            on = (
                "a random input" if self._inferences == 1 else f"{self._inferences} inputs in a row"
            )
            name = self.referee.reference.name
            but = ", but for the tensors listed" if self.differences else ""
            yield f"Values: the outputs equal {name} bit for bit on {on}{but}."
        if matched := self._channels.matched:
            yield f"Constants: {matched:,} channels have the model's weights, bias and scale."
        yield "Data flow: no step reads an empty byte, or spoils another operator's input."
        yield HARDWARE_RULES

    def not_checked(self) -> Iterator[str]:
        if self._on_cpu and self._compiled.calls_functions:
            yield f"Functions on the CPU ({self._on_cpu:,}) took their results from the reference."
        elif self._on_cpu and self.referee.reference.name == LiteRt.name and not self.refusal:
            yield f"CPU operators ({self._on_cpu:,}) were run by LiteRT, not by TFLite Micro."
        if self._original.graph and (others := self._channels.others):
            yield f"Channels that the compiler rewrote ({others:,}) are judged by results alone."
        kernels = (step for step in self._compiled.program.steps if isinstance(step, NpuStep))
        if any(step.operation.activation in CURVES for step in kernels):
            yield "The NPU's built-in tanh and sigmoid are taken to be TFLite's 16-bit ones."
        if self.unvisited:
            yield f"No input that was tried led a branch to some of the steps ({self.unvisited:,})."
        yield NOT_ON_A_BOARD


def _twins(original: Reference, compiled: CompiledModel) -> dict[int, int]:
    """Compiled tensors to the original's: its ends by position, others by a name used once."""
    sides = ((original.inputs, compiled.inputs), (original.outputs, compiled.outputs))
    for ports, indices in sides:
        if [port.dtype for port in ports] != [compiled.tensors[i].dtype for i in indices]:
            raise InputError(_OTHER_ENDS)
    tensors = original.graph.tensors if original.graph else ()
    count = len(decode_model(compiled.data).subgraphs[0].tensors) if compiled.callees else None
    own = dict(enumerate(compiled.tensors[:count]))
    uses = Counter([t.name for t in tensors] + [t.name for t in own.values()])
    sources = {tensor.name: index for index, tensor in enumerate(tensors) if uses[tensor.name] == 2}
    twins = {i: sources[t.name] for i, t in own.items() if t.name in sources}
    twins |= {i: t.source for i, t in enumerate(compiled.tensors) if t.source is not None}
    for ports, indices in sides:
        twins |= {index: port.source for index, port in zip(indices, ports, strict=True)}
    return twins
