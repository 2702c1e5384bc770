"""The changes that would help a plan most, each with its gain.

All of it comes from the plan, its frontier and its timeline, so it costs next to nothing.
`cascader.report.what_if` has the advice that takes another search.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cascader.device.memory import BRICK, Layout
from cascader.integers import round_up
from cascader.judgement import needed_sram_bytes
from cascader.limits import Limits
from cascader.names import shorten
from cascader.operators.flow import JUNCTION_OPS
from cascader.program.plan_file import FrontierPoint, PartEntry, Plan, TensorEntry
from cascader.program.step_costs import Bound
from cascader.program.steps import Buffer
from cascader.report.extremes import extremes
from cascader.report.firmware_advice import heavy_ends, residencies
from cascader.report.occupancy import Peak, covered_bytes
from cascader.report.wording import counted, duration, share, size

WORTHWHILE = 0.02  # of the time or of the SRAM
_NEARLY_FREE = 0.05  # of the time


_Flags = Callable[[FrontierPoint], str]  # that ask for that plan, or a better one


class Advice(NamedTuple):
    gain: float  # as a fraction of the plan's time or of its SRAM
    text: str
    is_guess: bool = False  # only another search would give the true gain
    flag: str = ""  # advice from a search replaces other advice on the same flag


def advise(plan: Plan, peak: Peak, limits: Limits, goal: str = "performance") -> list[Advice]:
    """Greatest gain first, and guesses last. Some needs a plan that lists its frontier."""

    def asking_for(point: FrontierPoint) -> str:
        """Under another goal, more SRAM alone would change nothing."""
        needed = needed_sram_bytes(limits, plan.device, point)
        return f"--sram {needed}" + " --optimise performance" * (goal != "performance")

    found = [
        *(Advice(math.inf, text) for text in extremes(plan, asking_for)),
        *_more_sram(plan, asking_for),
        *_less_sram(plan, asking_for),
        *_brick_padding(plan, peak),
        *_integer_ends(plan),
        *_cpu_operators(plan),
        *(_split_cascades(plan) if plan.frontier else ()),
        *_temporaries(plan, peak),
        *_resident_weights(plan, limits, goal),
        *(_streams(plan) if plan.frontier else ()),
        *(_model_ends(plan, peak) if plan.frontier else ()),
    ]
    worthwhile = (advice for advice in found if advice.gain >= WORTHWHILE)
    return sorted(worthwhile, key=lambda advice: (advice.is_guess, -advice.gain))


def total_cycles(plan: Plan) -> int:
    return max(1, plan.summary.cycles + plan.summary.cpu_cycles)


def time_of(plan: Plan, cycles: int) -> str:
    return f"{duration(plan.device.seconds(cycles))} ({share(cycles, total_cycles(plan))})"


def _saved_by(plan: Plan, point: FrontierPoint) -> int:
    """The CPU's cycles count too: with streaming, thinner stripes take more calls of the driver."""
    return plan.summary.cycles + plan.summary.cpu_cycles - point.cycles - point.cpu_cycles


def _more_sram(plan: Plan, asking_for: _Flags) -> Iterator[Advice]:
    """The point with the best return on its extra bytes."""
    own = plan.summary

    def saved(point: FrontierPoint) -> int:
        return _saved_by(plan, point)

    def extra_bytes(point: FrontierPoint) -> int:
        return point.total_sram_bytes - own.total_sram_bytes

    most_bytes = plan.device.sram_size_bytes or math.inf
    larger = [p for p in plan.frontier if extra_bytes(p) > 0 and p.total_sram_bytes <= most_bytes]
    if faster := [point for point in larger if saved(point) >= WORTHWHILE * total_cycles(plan)]:
        best = max(faster, key=lambda point: saved(point) / extra_bytes(point))
        yield Advice(
            saved(best) / total_cycles(plan),
            f"{size(extra_bytes(best))} more SRAM"
            f" ({asking_for(best)}) saves {time_of(plan, saved(best))}.",
        )


def _less_sram(plan: Plan, asking_for: _Flags) -> Iterator[Advice]:
    own = plan.summary
    tolerable = _NEARLY_FREE * total_cycles(plan)
    best = next((point for point in plan.frontier if -_saved_by(plan, point) <= tolerable), None)
    if best and 0 < (freed := own.total_sram_bytes - best.total_sram_bytes) < own.total_sram_bytes:
        yield Advice(
            freed / own.total_sram_bytes,
            f"{asking_for(best)} frees {size(freed)}"
            f" ({share(freed, own.total_sram_bytes)}) and costs only"
            f" {time_of(plan, -_saved_by(plan, best))}.",
        )


def _padding_bytes(buffer: Buffer) -> int:
    if buffer.layout is not Layout.NHCWB16 or buffer.shape is None:
        return 0
    depth = buffer.shape.depth
    return buffer.size - buffer.size * depth // round_up(depth, BRICK)


def _brick_padding(plan: Plan, peak: Peak) -> Iterator[Advice]:
    """Channels are stored in bricks of 16, and computed in the micro-block's part of one."""
    lost_bytes = sum(map(_padding_bytes, peak.buffers))
    lost = Counter[int]()  # by depth, as a share in thousandths
    for buffer in peak.buffers:
        if buffer.shape and _padding_bytes(buffer):
            lost[buffer.shape.depth] += 1000 * _padding_bytes(buffer) // plan.summary.sram_bytes
    idle_cycles = 0
    lanes = min(block.depth for block in plan.device.npu.micro_blocks)
    for part in plan.parts:
        if part.bound in (Bound.MACS, Bound.OUTPUT) and part.stripe and part.stripe.depth > lanes:
            depth = part.stripe.depth
            idle = part.cycles - part.cycles * depth // round_up(depth, lanes)
            idle_cycles += idle
            lost[depth] += 1000 * idle // total_cycles(plan)
    costs = {
        f"{size(lost_bytes)} of the peak": lost_bytes / max(1, plan.summary.sram_bytes),
        f"at least {time_of(plan, idle_cycles)} in idle lanes": idle_cycles / total_cycles(plan),
    }
    if worst := lost.most_common(1):
        depth = worst[0][0]
        yield Advice(
            max(costs.values()),
            f"Brick padding costs {' and '.join(t for t, c in costs.items() if c >= WORTHWHILE)}:"
            f" {depth} channels take the bricks of {round_up(depth, BRICK)}."
            f" Multiples of {BRICK} lose nothing.",
        )


def float_ends(plan: Plan) -> dict[int, PartEntry]:
    """The float inputs and outputs that --integer-io would drop, each with its conversion."""
    if plan.model.options.integer_io or not plan.model.name.endswith(".tflite"):
        return {}
    readers = Counter(tensor for part in plan.parts for tensor in part.inputs)
    ends: dict[int, PartEntry] = {}
    for part in plan.parts:
        if part.op == "quantize" and part.inputs[0] in plan.model.inputs:
            ends |= {part.inputs[0]: part} if readers[part.inputs[0]] == 1 else {}
        elif part.op == "dequantize" and part.outputs[0] in plan.model.outputs:
            ends |= {} if readers[part.outputs[0]] else {part.outputs[0]: part}
    return {end: part for end, part in ends.items() if "float" in plan.tensors[end].dtype}


def _integer_ends(plan: Plan) -> Iterator[Advice]:
    ends = float_ends(plan)
    cycles = sum(part.cycles for part in ends.values())
    held = sum(_whole_bytes(plan.tensors[end]) for end in ends)
    if ends and plan.summary.cycles:
        yield Advice(
            max(cycles / total_cycles(plan), min(held / max(1, plan.summary.sram_bytes), 1)),
            f"--integer-io drops {size(held)} of floating-point inputs and outputs, and saves the"
            f" CPU roughly {time_of(plan, cycles)} of converting them.",
            flag="--integer-io",
        )


def _whole_bytes(tensor: TensorEntry) -> int:
    return int(np.prod(tensor.shape)) * np.dtype(tensor.dtype).itemsize


def _other_cpu_parts(plan: Plan) -> list[PartEntry]:
    """Less those that call subgraphs, which no operator of the NPU could replace."""
    conversions = {part.id for part in float_ends(plan).values()}
    return [p for p in plan.fallbacks if p.id not in conversions and p.op not in JUNCTION_OPS]


def _cpu_operators(plan: Plan) -> Iterator[Advice]:
    on_cpu = _other_cpu_parts(plan)
    if not on_cpu or not plan.summary.cycles:
        return
    cycles_by_op = Counter[str]()
    for part in on_cpu:
        cycles_by_op[part.op] += part.cycles
    ((op, cycles),) = cycles_by_op.most_common(1)
    yield Advice(
        cycles / total_cycles(plan),
        f"{shorten([op])[op]} takes roughly {time_of(plan, cycles)} on the CPU:"
        " replace it with operators that the NPU runs.",
    )


def _split_cascades(plan: Plan) -> Iterator[Advice]:
    on_cpu = _other_cpu_parts(plan)
    if not on_cpu or not plan.summary.cycles or plan.device.dedicated_sram:
        return

    def whole_bytes(part: PartEntry) -> int:
        tensors = [plan.tensors[index] for index in {*part.inputs, *part.outputs}]
        inner = [t for t in tensors if t.id not in (*plan.model.inputs, *plan.model.outputs)]
        return sum(_whole_bytes(tensor) for tensor in inner if not tensor.is_constant)

    largest, least = max(on_cpu, key=whole_bytes), plan.frontier[0].sram_bytes
    if least / 2 < (held := whole_bytes(largest)):
        yield Advice(
            min(held, least) / plan.summary.sram_bytes,
            f"{shorten([largest.op])[largest.op]} (Part {largest.id}) splits a cascade, since the"
            f" CPU needs whole tensors: {size(held)}, where the smallest plan takes {size(least)}."
            " On the NPU they could be striped.",
        )


def temporaries_by_op(plan: Plan, peak: Peak) -> Counter[str]:
    """Bytes at the peak that exist only because a layer takes several NPU operations."""
    users: dict[int | None, set[tuple[str, str]]] = {}
    for part in plan.parts:
        for tensor in (*part.inputs, *part.outputs):
            root = plan.tensors[tensor].view_of
            users.setdefault(tensor if root is None else root, set()).add((part.layer, part.op))
    held = Counter[str]()
    for buffer in peak.buffers:
        layers = users.get(buffer.tensor, set())
        is_end = buffer.tensor in (*plan.model.inputs, *plan.model.outputs)
        if len(layers) == 1 and buffer.shape and not is_end:
            held[next(iter(layers))[1]] += buffer.size
    return held


def _temporaries(plan: Plan, peak: Peak) -> Iterator[Advice]:
    for op, held in temporaries_by_op(plan, peak).most_common(1):
        is_on_cpu = any(part.op == op for part in plan.fallbacks) or op in JUNCTION_OPS
        if (
            held >= peak.live_bytes / 4 and not is_on_cpu and not plan.model.name.endswith(".tosa")
        ):  # it has no CPU
            yield Advice(
                min(held, peak.live_bytes) / plan.summary.sram_bytes,
                f"{op} may be better left to the CPU: its temporaries are {size(held)} of the"
                f" peak. --verbose works out the gain of --ignore-ops {op.upper()}.",
                is_guess=True,
            )


def _resident_weights(plan: Plan, limits: Limits, goal: str) -> Iterator[Advice]:
    """Within the budget if that gains enough, and else with the SRAM that holds them all."""
    device, own = plan.device, needed_sram_bytes(limits, plan.device, plan.summary)
    home = Bound.DRAM if device.constant_bus.name == "Dram" else Bound.FLASH
    bound = [part for part in plan.parts if part.bound in (home, Bound.DMA, Bound.COMMANDS)]
    if sum(part.cycles for part in bound) < WORTHWHILE * total_cycles(plan):
        return
    limit = limits.sram_limit(device)
    for kept, saved in residencies(plan, None if limit is None else limit - own):
        needed = own + kept
        fits = limit is None or needed <= limit
        flags = f" --sram {needed}" * (not fits) + " --optimise performance" * (
            goal != "performance"
        )
        if saved >= WORTHWHILE * total_cycles(plan) and needed <= (
            device.sram_size_bytes or needed
        ):
            yield Advice(
                saved / total_cycles(plan),
                f"{counted(len(bound), 'Part')} {'are' if len(bound) > 1 else 'is'} {home}-bound."
                f" In generated C, --resident-weights{flags} keeps"
                f" {size(kept)} in {'spare ' * fits}SRAM, and saves about {time_of(plan, saved)}.",
                flag="--resident-weights",
            )
            return


def _streams(plan: Plan) -> Iterator[Advice]:
    least = plan.frontier[0].sram_bytes
    for side, held in heavy_ends(plan).items():
        yield Advice(
            held / least,
            f"The {side} is {size(held)}, where the smallest plan takes {size(least)}. In generated"
            f" C, --stream-{side} holds only a few of its rows: --verbose works out the gain.",
            is_guess=True,
            flag=f"--stream-{side}",
        )


def end_bytes(plan: Plan, peak: Peak) -> int:
    """Bytes at the peak that only the model's inputs and outputs take."""
    ends = (*plan.model.inputs, *plan.model.outputs)
    others = covered_bytes(buffer for buffer in peak.buffers if buffer.tensor not in ends)
    return peak.live_bytes - others


def _model_ends(plan: Plan, peak: Peak) -> Iterator[Advice]:
    held = end_bytes(plan, peak)
    is_smallest = plan.summary.sram_bytes <= plan.frontier[0].sram_bytes
    if is_smallest and not float_ends(plan) and held and held >= peak.live_bytes / 2:
        yield Advice(
            held / plan.summary.sram_bytes,
            f"The model's own inputs and outputs are {size(held)} of the peak. If the application"
            " holds them elsewhere, --separate-io-regions frees up to that much.",
            is_guess=True,
        )
