"""Stores a stream of weights once, where layers differ only in their scales and biases.

Tied layers and unrolled recurrences do. A plan keeps each layer's scales and weights in one buffer,
so that one transfer can fetch both. Kernels that read them in place need not have them together.
"""

from collections.abc import Callable

from msgspec.structs import replace

from cascader.device.memory import Memory
from cascader.program.steps import Buffer, DmaStep, NpuStep, Program, Span, Step

Contents = Callable[[Buffer], bytes]
_Reading = tuple[tuple[Span, ...], tuple[Span, ...]]  # the weights and the scales of a step


def with_shared_weights(program: Program, contents: Contents) -> tuple[Program, dict[int, bytes]]:
    """Also the new contents of each buffer that is left with its scales alone."""
    copied = {each.copy_of for each in program.buffers}
    copied |= {step.source.buffer for step in program.steps if isinstance(step, DmaStep)}
    streams: dict[tuple[bytes, ...], tuple[Span, ...]] = {}
    buffers, moved, left = list(program.buffers), dict[_Reading, _Reading](), {}
    for number, ((weights, scales), *others) in _readings(program).items():
        home = buffers[number]
        if home.memory is not Memory.FLASH or not home.encoding or others:
            continue
        data = contents(home)
        first = streams.setdefault(_cut(data, weights), weights)
        if first != weights and number not in copied:
            left[number] = b"".join(_cut(data, scales))
            buffers[number] = replace(home, size=len(left[number]))
            moved[weights, scales] = first, _together(scales)

    def repointed(step: Step) -> Step:
        if isinstance(step, NpuStep) and (found := moved.get((step.weights, step.scales))):
            return replace(step, weights=found[0], scales=found[1])
        return step

    steps = tuple(map(repointed, program.steps)) if moved else program.steps
    return program._replace(buffers=tuple(buffers), steps=steps), left


def _readings(program: Program) -> dict[int, set[_Reading]]:
    """By buffer."""
    readings: dict[int, set[_Reading]] = {}
    for step in program.steps:
        if isinstance(step, NpuStep) and step.weights:
            readings.setdefault(step.weights[0].buffer, set()).add((step.weights, step.scales))
    return readings


def _cut(data: bytes, spans: tuple[Span, ...]) -> tuple[bytes, ...]:
    return tuple(data[span.offset : span.offset + span.length] for span in spans)


def _together(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    """Their lengths keep each aligned."""
    starts = (sum(each.length for each in spans[:count]) for count in range(len(spans)))
    return tuple(span._replace(offset=at) for span, at in zip(spans, starts, strict=True))
