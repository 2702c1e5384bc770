"""Chooses the input of a self-test, and has the reference say what must come out."""

import zlib
from contextlib import closing
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cascader.checker.evaluation import evaluate
from cascader.checker.referee import Referee
from cascader.containers.c.self_test import FLOAT_STEPS, Answer, SelfTest, Stimulus
from cascader.errors import InputError
from cascader.frontends.front_end import Bounds, FrontEnd, NoReference
from cascader.graph.part import CpuPart
from cascader.graph.tensor import Tensor

# Full-scale noise saturates many classifiers, and fine noise averages out to a blank. So quieter
# inputs and ones in longer runs are tried too: by how many bits, and runs of which power of two.
_TRIALS = [(quieter, shift) for shift, quieter in product((0, 4, 8), (0, 2, 4))] + [(7, 0)]
_TELLING_VALUES = 8  # different unsaturated values, beyond which an output is no better a witness
_SEED_STRIDE = 0x0100_0193


def make_self_test(front_end: FrontEnd, *, needs_answer: bool = True) -> SelfTest:
    """Where no reference runs, a model wholly on the NPU is held to the checker's arithmetic.

    Without `needs_answer`, a test that has inputs and no checksum will do.
    """
    graph = front_end.graph
    if needs_answer and not any(map(_is_exact, graph.output_tensors)):
        raise InputError(
            "A self-test needs an output that every runtime computes to the last bit, and this "
            "model's are all made by float operators on the CPU."
        )
    try:
        return _most_telling(front_end, is_independent=True)
    except NoReference as error:
        if any(isinstance(part, CpuPart) for part in graph.part_order):
            raise InputError(f"A self-test needs the reference's outputs, but {error}.") from None
        return _most_telling(front_end, is_independent=False)


def _most_telling(front_end: FrontEnd, *, is_independent: bool) -> SelfTest:
    """Of the inputs tried, the first whose outputs are all telling, or else the most telling."""
    graph, ports = front_end.graph, front_end.reference().inputs
    exact = [_is_exact(tensor) for tensor in graph.output_tensors]
    best: tuple[float, SelfTest] | None = None
    for trial, (quieter, shift) in enumerate(_TRIALS):
        stimuli = tuple(
            _within(_stimulus(tensor, trial * len(ports) + index + 1, quieter, shift), port.bounds)
            for index, (tensor, port) in enumerate(zip(graph.input_tensors, ports, strict=True))
        )
        outputs = (_outputs if is_independent else _own_outputs)(front_end, stimuli)
        checked = [values for values, is_exact in zip(outputs, exact, strict=True) if is_exact]
        merits = [_merit(values) for values in checked] or [1]
        if best is None or min(merits) + fmean(merits) > best[0]:
            answers = tuple(
                Answer(values.nbytes, zlib.crc32(values.tobytes()) if is_exact else None)
                for values, is_exact in zip(outputs, exact, strict=True)
            )
            unsaturated = sum(_unsaturated(values).size for values in checked)
            test = SelfTest(stimuli, answers, unsaturated, is_independent)
            best = min(merits) + fmean(merits), test
        if min(merits) == 1:
            break
    assert best is not None
    return best[1]


def _is_exact(output: Tensor) -> bool:
    """Float kernels differ between runtimes and processors, but for one that only rescales."""
    makers = (part for part in output.root.producers if isinstance(part, CpuPart))
    return "float" not in output.dtype or all(part.op == "dequantize" for part in makers)


def _stimulus(tensor: Tensor, number: int, quieter: int, shift: int) -> Stimulus:
    dtype, seed = np.dtype(tensor.dtype), number * _SEED_STRIDE % 2**32
    if dtype == np.float32:
        span = 2 * FLOAT_STEPS >> quieter
        return Stimulus(tensor.shape, tensor.dtype, seed, -span // 2, span, shift)
    if dtype.kind not in "iub":
        raise InputError(f"A self-test cannot make input {tensor.name!r}, of type {tensor.dtype}.")
    if dtype.kind == "b":
        return Stimulus(tensor.shape, tensor.dtype, seed, 0, 2, shift)
    # Wider integers are mostly indices and counts, which must be small and not negative.
    limits = np.iinfo(dtype if dtype.itemsize <= 2 else np.uint8)
    span = limits.max - limits.min + 1 >> quieter
    centre = tensor.quantization.zero_point if tensor.quantization else 0
    low = min(max(centre - span // 2, limits.min), limits.max + 1 - span)
    return Stimulus(tensor.shape, tensor.dtype, seed, low, span, shift)


def _within(stimulus: Stimulus, bounds: Bounds | None) -> Stimulus:
    """Narrowed to the values that every element of the input may take, if there are any."""
    if bounds is None:
        return stimulus
    steps = FLOAT_STEPS if "float" in stimulus.dtype else 1
    low = max(stimulus.low, int(np.max(bounds[0]) * steps))
    stop = min(stimulus.low + stimulus.span, int(np.min(bounds[1]) * steps) + 1)
    span = 1 << max(stop - low, 1).bit_length() - 1
    return stimulus._replace(low=low, span=span) if low < stop else stimulus


def _outputs(front_end: FrontEnd, stimuli: tuple[Stimulus, ...]) -> list[NDArray[Any]]:
    reference = front_end.reference()
    ports = zip(reference.inputs, stimuli, strict=True)
    with closing(Referee(reference)) as referee:  # a new one, whose state is at rest
        referee.start({port.source: stimulus.values() for port, stimulus in ports})
        values = referee.result()
    return [np.asarray(values[port.source], port.dtype) for port in reference.outputs]


def _own_outputs(front_end: FrontEnd, stimuli: tuple[Stimulus, ...]) -> list[NDArray[Any]]:
    graph = front_end.valued
    inputs = zip(graph.input_tensors, stimuli, strict=True)
    values = evaluate(graph, {tensor: stimulus.values() for tensor, stimulus in inputs})
    return [values[tensor] for tensor in graph.output_tensors]


def _unsaturated(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind not in "iu":
        return values
    limits = np.iinfo(values.dtype)
    return np.asarray(values[(limits.min < values) & (values < limits.max)])


def _merit(values: NDArray[Any]) -> float:
    """From 0 to 1. Equal values count once: a map that is all background says little."""
    wanted = min(values.size, _TELLING_VALUES)
    return min(np.unique(_unsaturated(values)).size / wanted, 1) if wanted else 1
