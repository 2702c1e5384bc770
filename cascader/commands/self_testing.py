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
from cascader.containers.c.functions import is_supplied
from cascader.containers.c.self_test import FLOAT_STEPS, Answer, SelfTest, Stimulus
from cascader.errors import InputError
from cascader.frontends.front_end import Bounds, FrontEnd, NoReference, Tensors
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import CpuPart
from cascader.graph.tensor import Tensor

# Full-scale noise saturates many classifiers, and fine noise averages out to a blank. So quieter
# inputs and ones in longer runs are tried too: by how many bits, and runs of which power of two.
_TRIALS = [(quieter, shift) for shift, quieter in product((0, 4, 8), (0, 2, 4))] + [(7, 0)]
_TELLING_VALUES = 8  # different unsaturated values, beyond which an output is no better a witness
_SEED_STRIDE = 0x0100_0193


def make_self_test(front_end: FrontEnd, *, needs_answer: bool = True) -> SelfTest:
    """Where no reference runs, a model wholly on the NPU is held to the checker's arithmetic.

    Without `needs_answer`, a test that has no checksum of an output will do. It then has those of
    what the NPU hands to operators on the CPU.
    """
    graph = front_end.graph
    if needs_answer and not any(map(_is_exact, graph.output_tensors)):
        raise InputError(
            "A self-test needs an output that every runtime computes to the last bit, and this "
            "model's are all made by float operators on the CPU."
        )
    try:
        operands = [] if needs_answer else _handed_over(graph)
        return _most_telling(front_end, operands, is_independent=True)
    except NoReference as error:
        if not any(isinstance(part, CpuPart) for part in graph.part_order):
            return _most_telling(front_end, [], is_independent=False)
        if needs_answer:
            raise InputError(f"A self-test needs the reference's outputs, but {error}.") from None
        stimuli = (_stimulus(each, n + 1, 0, 0) for n, each in enumerate(graph.input_tensors))
        answers = (Answer(each.size, None) for each in graph.output_tensors)
        return SelfTest(tuple(stimuli), tuple(answers), 0, is_independent=True)


def _handed_over(graph: CascaderGraph) -> list[int]:
    """The model's numbers for what the NPU gives the application's functions, if it is exact."""
    doubtful: set[Tensor] = set()  # behind a float operator
    found: dict[int, None] = {}
    for part in graph.part_order:
        tensors = (*part.inputs, *part.output_tensors)
        is_function = isinstance(part, CpuPart) and is_supplied(part)
        for tensor in part.inputs if is_function else ():
            by_npu = any(not isinstance(maker, CpuPart) for maker in tensor.producers)
            is_exact = by_npu and not tensor.is_variable and tensor.root not in doubtful
            if is_exact and tensor.source is not None:
                found[tensor.source] = None
        has_floats = is_function and any("float" in tensor.dtype for tensor in tensors)
        if has_floats or any(tensor.root in doubtful for tensor in part.inputs):
            doubtful.update(tensor.root for tensor in part.output_tensors)
    return list(found)


def _most_telling(front_end: FrontEnd, operands: list[int], *, is_independent: bool) -> SelfTest:
    """Of the inputs tried, the first whose outputs are all telling, or else the most telling."""
    graph, ports = front_end.graph, front_end.reference().inputs
    exact = [_is_exact(tensor) for tensor in graph.output_tensors]
    best: tuple[float, SelfTest] | None = None
    for trial, (quieter, shift) in enumerate(_TRIALS):
        stimuli = tuple(
            _within(_stimulus(tensor, trial * len(ports) + index + 1, quieter, shift), port.bounds)
            for index, (tensor, port) in enumerate(zip(graph.input_tensors, ports, strict=True))
        )
        inner = _by_the_reference(front_end, stimuli) if is_independent else {}
        outputs = _outputs(front_end, inner) if is_independent else _own_outputs(front_end, stimuli)
        handed = {source: np.asarray(inner[source]) for source in operands if source in inner}
        checked = [values for values, is_exact in zip(outputs, exact, strict=True) if is_exact]
        checked += handed.values()
        merits = [_merit(values) for values in checked] or [1]
        if best is None or min(merits) + fmean(merits) > best[0]:
            answers = tuple(
                Answer(values.nbytes, zlib.crc32(values.tobytes()) if is_exact else None)
                for values, is_exact in zip(outputs, exact, strict=True)
            )
            unsaturated = sum(_unsaturated(values).size for values in checked)
            sums = tuple((source, zlib.crc32(each.tobytes())) for source, each in handed.items())
            test = SelfTest(stimuli, answers, unsaturated, is_independent, sums)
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


def _by_the_reference(front_end: FrontEnd, stimuli: tuple[Stimulus, ...]) -> Tensors:
    reference = front_end.reference()
    ports = zip(reference.inputs, stimuli, strict=True)
    with closing(Referee(reference)) as referee:  # a new one, whose state is at rest
        referee.start({port.source: stimulus.values() for port, stimulus in ports})
        return referee.result()


def _outputs(front_end: FrontEnd, values: Tensors) -> list[NDArray[Any]]:
    return [np.asarray(values[port.source], port.dtype) for port in front_end.reference().outputs]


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
