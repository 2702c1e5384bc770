"""From a recipe to the smallest program that has its settings, and results that would show a fault.

Values stay in the ranges that real models have: an examination must not fail a board over a corner
of the arithmetic that no plan reaches.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.backends.proven import combinations_of
from cascader.board.exercises import Exercise, Workbench
from cascader.board.recipes import Recipe
from cascader.checker.arithmetic import compute
from cascader.checker.scaling import CURVES, type_range
from cascader.checker.windows import axes_of
from cascader.containers.c.self_test import Stimulus
from cascader.device.blocks import choose_traversal
from cascader.device.description import Device
from cascader.device.families import Capability
from cascader.device.memory import BRICK, Layout
from cascader.integers import ceil_div, round_up
from cascader.operators.geometry import NO_PADDING, POINT, Padding, Shape, Window
from cascader.operators.npu import (
    COMPARISONS,
    ELEMENT_BYTES,
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    UNIT,
    WEIGHTED,
    Activation,
    Filter,
    Kind,
    OperandScaling,
    Operation,
    Ratio,
    Resampling,
    Rounding,
    Scale,
    StoredOrder,
    Traversal,
    Upscale,
)
from cascader.operators.rescaling import curve_table
from cascader.program.steps import (
    TABLE_BUFFER,
    TABLE_BYTES,
    TABLE_SLOT_BYTES,
    Accumulators,
    DmaStep,
    FeatureMap,
    Link,
    NpuStep,
    Span,
    Step,
    Tiles,
)

_SHIFTS = (Kind.SHL, Kind.SHR, Kind.LSR)
_ARGMAXES = (Kind.ARGMAX_X, Kind.ARGMAX_Y)
_POINTWISE = (*ELEMENTWISE, Kind.RESIZE, Kind.RESCALE, Kind.MATMUL, Kind.REDUCE_SUM)
_SUMS = (Kind.ADD, Kind.SUB)
_RESCALED = (*_SUMS, Kind.MUL, Kind.ABS, Kind.LRELU, Kind.REDUCE_SUM, Kind.AVERAGE_POOL)
_QUANTISED = {*_RESCALED, *WEIGHTED, Kind.SUM_POOL, Kind.MATMUL} - {Kind.REDUCE_SUM}
_NOISE_BITS = {1: 8, 2: 13, 4: 15, 8: 20}  # by the bytes of an element
_ZERO_POINTS = {"int8": -3, "uint8": 125}
_FRACTION = 0.7315  # of every scale: with many bits set, so that each rounding matters
_CURVE_INPUT = 20_000  # below which tanh and sigmoid are not yet flat


class _Noise(NamedTuple):
    low: int
    span: int


def specimen(device: Device, recipe: Recipe, name: str) -> Exercise:
    """Raises KeyError for a recipe that lacks a setting. The result may yet be illegal."""
    for shape, block in _sizes(device, recipe):
        maker = _Maker(device, recipe, shape, block)
        wanted = ", ".join((f"{recipe['unit']} block", *recipe.get("block", ())))
        if not recipe.get("block") or wanted in combinations_of(device.npu, maker.step):
            return maker.bench.exercise(name, maker.steps())
    raise KeyError("block")


def _sizes(device: Device, recipe: Recipe) -> Iterator[tuple[Shape, Shape]]:
    """Outputs and blocks, from the least. The usual output has several blocks, and ragged ones."""
    micro = recipe.get("micro") or device.npu.micro_blocks[0]
    kind, brick = recipe["kind"], round_up(BRICK, micro.depth)
    if kind is Kind.RESIZE:
        yield Shape(4, 6, BRICK), Shape(1, micro.width, BRICK)
    elif "not whole bricks" in recipe.get("block", ()):
        yield Shape(3, 6, 8), Shape(micro.height, micro.width, 8)
    elif recipe.get("block"):
        sides = product((4, 8, 12, 16, 24, 32), (4, 8, 12, 16, 24, 32, 64, 128), {brick, 64})
        blocks = sorted((Shape(*each) for each in sides), key=lambda block: (block.elements, block))
        yield from ((block, block) for block in blocks)
    elif recipe.get("sequence") == "accumulators":  # which hold one block
        yield Shape(4, 4, BRICK), Shape(micro.height if kind is Kind.MATMUL else 4, 4, brick)
    elif recipe.get("sequence") == "pair":
        yield Shape(16, 8, BRICK), Shape(micro.height, micro.width, brick)
    else:
        # A second brick shows the stride between bricks, but would double a filter.
        depth = BRICK if kind in WEIGHTED and recipe["ofm_layout"] == "NHWC" else 2 * BRICK
        sizes = Shape(4, 6, depth), Shape(round_up(2, micro.height), 4, brick)
        axis = Shape._fields[_transpose(recipe).axes[2]]  # whose elements are stored side by side
        whole = {axis: BRICK} if axis != "depth" and recipe["ofm_layout"] != "NHWC" else {}
        yield sizes[0]._replace(**whole), sizes[1]._replace(**whole)


class _Maker:
    """`step` has its maps and its block at once. `steps` gives it values, scales and company."""

    def __init__(self, device: Device, recipe: Recipe, shape: Shape, block: Shape) -> None:
        self.device, self.recipe, self.bench = device, recipe, Workbench(device)
        self.is_native = device.npu.can(Capability.OPERAND_SCALES)
        kind = recipe["kind"]
        window, padding = _window(recipe)
        operation = self._operation(window)
        is_deep = recipe["ifm_layout"] != "NHWC" and "in pieces" not in recipe.get("window", ())
        depth = 2 * BRICK if is_deep else BRICK
        depth = 4 * BRICK if recipe.get("block") == ("in over half the input RAM",) else depth
        shape = shape._replace(
            height=1 if kind is Kind.MATMUL else shape.height,
            width=1 if kind is Kind.ARGMAX_X else shape.width,
            depth=1 if kind is Kind.REDUCE_SUM else shape.depth,
        )
        read = _input_shape(operation, padding, shape)
        read = read._replace(depth=depth) if kind in READS_ALL_CHANNELS else read
        traversal = choose_traversal(device.npu, operation, read.depth)
        if "part_kernel" in recipe:
            traversal = Traversal.PART_KERNEL if recipe["part_kernel"] else Traversal.DEPTH_FIRST
        second = _second_shape(recipe, read, shape)
        self.step = NpuStep(
            operation,
            self._map("ifm", read),
            self._map("ofm", operation.transpose.stored(shape)),
            block,
            second and self._map("ifm2", second),
            padding,
            traversal,
            micro_block=recipe["micro"] if self.is_native else None,
            sparse=recipe.get("sparse", False),
            fast_weights=recipe.get("fast", False),
        )

    def _operation(self, window: Window) -> Operation:
        recipe, kind = self.recipe, self.recipe["kind"]
        first, second, result = (recipe[f"{role}_dtype"] for role in ("ifm", "ifm2", "ofm"))
        takes_two = recipe["binary"] or kind is Kind.MATMUL
        traits = dict(trait.rsplit(" ", 1) for trait in recipe["ofm_traits"])
        usual = Rounding.NATURAL if kind is Kind.AVERAGE_POOL else Rounding.DOUBLE
        operation = Operation(
            kind,
            first,
            result,
            window,
            recipe["upscale"],
            ifm2_dtype=second if takes_two else None,
            scalar=3 if recipe["binary"] and recipe["scalar"] else None,
            reversed_operands=recipe.get("reversed", False),
            operand_scaling=OperandScaling.EACH if self.is_native else OperandScaling.BOTH,
            output_scale=UNIT if self.is_native and kind not in WEIGHTED else None,
            rounding=recipe.get("rounding", usual),
            accumulator_bits=self.device.npu.traits.wide_accumulator_bits if recipe["wide"] else 32,
            activation=recipe["activation"],
            index_dtype=recipe["index_dtype"],
            transpose=_transpose(recipe),
            reverse=Shape._fields.index(traits["reversed in"]) if "reversed in" in traits else None,
        )
        if kind is Kind.RESIZE:
            ratio = Ratio(2, 3) if recipe["shrinks"] else Ratio(2, 1)
            operation = operation.but(resampling=Resampling(recipe["sampling"], ratio, ratio))
        return _with_operand_scales(_with_zero_points(operation, recipe), recipe)

    def _map(self, role: str, shape: Shape) -> FeatureMap:
        dtype, layout = self.recipe[f"{role}_dtype"], Layout[self.recipe[f"{role}_layout"]]
        plain = self.bench.feature_map(self.device.arena, shape, dtype, layout)
        return _addressed(plain, self.recipe[f"{role}_traits"])

    def steps(self) -> list[Step]:
        step, filter = self._scaled(self.step)
        step = self.bench.weighted(step, filter) if filter else step
        sequences = {"chain": self._chain, "accumulators": self._sums_kept, "pair": self._pair}
        kernels = sequences.get(self.recipe.get("sequence", ""), lambda alone: [alone])(step)
        tables = (self._table(*each) for kernel in kernels for each in kernel.operations)
        return [*(table for table in tables if table), *kernels]

    def _scaled(self, step: NpuStep) -> tuple[NpuStep, Filter | None]:
        """With the loudest inputs, and a scale, that fill the output's range and stay inside it."""
        operation, filter = step.operation, _filter(step)
        room = _room(operation) / (3 if self.recipe.get("sequence") == "accumulators" else 1)
        is_scaled = self._is_scaled(step)
        for quieter in range(_NOISE_BITS[ELEMENT_BYTES[operation.ifm_dtype]]):
            noises = _noises(operation, quieter)
            peak = _peak(step, filter, noises)
            if is_scaled or peak <= room:
                break
        for each, dtype, noise in zip(step.inputs, _dtypes(operation), noises, strict=False):
            self.bench.fill(each.buffer, dtype, *noise)
        shift = max(math.ceil(math.log2(max(peak, 1) / room)), 0)
        if filter:
            bits = self.device.npu.traits.scale_bits[operation.accumulator_bits > 32][1]
            # Even shifts alone, so that more programs share their scales.
            multiplier, shift = _fraction(round_up(shift, 2), min(bits, 31))
            every = np.ones_like(filter.bias)
            return step, Filter(
                filter.shape, filter.weights, filter.bias, every * multiplier, every * shift
            )
        if operation.kind in (*_ARGMAXES, Kind.RESIZE):  # their results have 16 bits of fraction
            scale = Scale(1, 16 if operation.kind in _ARGMAXES else max(shift, 16))
        elif operation.ifm_dtype == "int32" and operation.kind in ELEMENTWISE:
            scale = Scale(1, max(shift, 1))
        else:
            scale = _fraction(shift)
        return replace(
            step, operation=operation.but(output_scale=scale)
        ) if is_scaled else step, None

    def _is_scaled(self, step: NpuStep) -> bool:
        operation = step.operation
        if operation.kind in WEIGHTED or self.is_native:
            return operation.kind in WEIGHTED or self.recipe.get("output_scale", False)
        if operation.kind is Kind.AVERAGE_POOL:
            return operation.window == POINT
        return operation.kind in _RESCALED and operation.ifm_dtype != "int32"

    def _table(self, operation: Operation, slot: int) -> DmaStep | None:
        if not (size := operation.table_bytes):
            return None
        if operation.activation in CURVES or size == TABLE_BYTES:
            curve = operation.activation if operation.activation in CURVES else Activation.TANH
            data = curve_table(curve).tobytes()
        else:
            data = Stimulus((size,), "uint8", 1, 0, 256, 0).values().tobytes()
        return DmaStep(self.bench.constant(data), Span(TABLE_BUFFER, slot * TABLE_SLOT_BYTES, size))

    def _sum(self, **fields: object) -> Operation:
        """Half the sum of two 8-bit operands."""
        scaling = OperandScaling.EACH if self.is_native else OperandScaling.BOTH
        half = Operation(Kind.ADD, "int8", "int8", ifm2_dtype="int8", operand_scaling=scaling)
        return half.but(output_scale=_fraction(1), **fields)

    def _input(self, shape: Shape, dtype: str = "int8") -> FeatureMap:
        made = self.bench.feature_map(self.device.arena, shape, dtype, Layout.NHWC)
        self.bench.fill(made.buffer, dtype, -128, 256)
        return made

    def _chain(self, step: NpuStep) -> list[NpuStep]:
        reads = self.recipe.get("reads", 2) - len(step.inputs)
        tables = self.recipe.get("tables", 0) - bool(step.operation.table_bytes)
        links = (
            Link(
                self._sum(
                    scalar=None if index < reads else 3,
                    activation=Activation.TABLE if index < tables else Activation.NONE,
                ),
                self._input(step.computed) if index < reads else None,
                (index + 1) * (index < tables),
            )
            for index in range(self.recipe.get("links", max(reads, tables, 1)))
        )
        return [replace(step, chain=tuple(links))]

    def _sums_kept(self, step: NpuStep) -> list[NpuStep]:
        adding = replace(step, accumulators=Accumulators.KEPT)
        if not self.recipe["biased"]:
            return [replace(step, stores=False), replace(adding, stores=False), adding]
        dtypes = ("int64", "int16") if self.recipe["wide"] else ("int32", "int8")
        loading = Operation(Kind.RESCALE, *dtypes, operand_scaling=OperandScaling.EACH).but(
            output_scale=UNIT, accumulator_bits=step.operation.accumulator_bits
        )
        maps = (self._input(step.computed, dtype) for dtype in dtypes)
        first = NpuStep(loading, next(maps), next(maps), step.block, micro_block=step.micro_block)
        first = replace(first, stores=False)
        return [first, adding]

    def _pair(self, step: NpuStep) -> list[NpuStep]:
        """A sum that takes the step's result, or in its broadcast form the first row of that."""
        taken, traits = step.ofm, self.recipe["pair"]
        shape = taken.shape
        if "reshaped" in traits:
            shape = Shape(shape.height * 2, shape.width // 2, shape.depth)
            tiles = Tiles(shape.height, shape.height, shape.width, (0,) * 4)
            taken = replace(taken, shape=shape, tiles=tiles, stride_y=taken.stride_y // 2)
        if "broadcast" in traits:
            taken = replace(taken, shape=shape._replace(height=1))
        result = self.bench.feature_map(self.device.arena, shape, "int8", Layout.NHWC)
        maps = self._input(shape), result, step.block, taken
        return [step, NpuStep(self._sum(), *maps, micro_block=step.micro_block)]


def _transpose(recipe: Recipe) -> StoredOrder:
    names = (trait[-3:] for trait in recipe["ofm_traits"] if trait.startswith("transposed to"))
    return StoredOrder[next(names, "HWC")]


def _window(recipe: Recipe) -> tuple[Window, Padding]:
    kind, traits, is_padded = recipe["kind"], recipe.get("window", ()), recipe["padded"]
    stride, dilation = 1 + ("strided" in traits), 1 + ("dilated" in traits)
    is_inside = "starting inside the map" in traits
    if kind is Kind.ARGMAX_X:
        return Window(1, 9 if "in pieces" in traits else 5), NO_PADDING
    if "in pieces" in traits:
        height, width = ceil_div(9, dilation), 1
    elif traits or is_padded:
        height, width = 3, 2
    elif kind in _POINTWISE or recipe.get("pointwise"):
        height = width = 1
    else:  # An average only changes types where it copies.
        copies = kind is Kind.AVERAGE_POOL and recipe["ifm_dtype"] != recipe["ofm_dtype"]
        height = width = 1 if copies or recipe["upscale"] is Upscale.ZEROS else 2
    window = Window(height, width, stride, stride, dilation, dilation)
    sides = Padding(0 if is_inside else window.span_y // 2, width - 1, window.span_y // 2, 0)
    return window, sides if is_padded else NO_PADDING


def _input_shape(operation: Operation, padding: Padding, shape: Shape) -> Shape:
    axes = zip(axes_of(operation, padding), shape, (padding.bottom, padding.right), strict=False)
    height, width = (ceil_div(axis.reach(0, n)[1] - after, axis.factor) for axis, n, after in axes)
    return Shape(height, width, shape.depth)


def _second_shape(recipe: Recipe, read: Shape, shape: Shape) -> Shape | None:
    if recipe["kind"] is Kind.MATMUL:
        return Shape(1, shape.depth, read.depth)
    if not recipe["binary"] or recipe["scalar"]:
        return None
    return shape._replace(**dict.fromkeys(recipe["broadcast"], 1))


def _addressed(plain: FeatureMap, traits: tuple[str, ...]) -> FeatureMap:
    """The same box in the same buffer, reached in the unusual ways that `traits` name."""
    (height, width, _), row, pixel = plain.shape, plain.stride_y, plain.stride_x
    if "tiled in width" in traits:  # its first row and column repeat, as for a bilinear resize
        return replace(plain, tiles=Tiles(1, 1, 1, (0,) * 4), stride_y=row - pixel)
    if "tiled in height" in traits:  # a ring whose seam is after the first row
        return replace(plain, tiles=Tiles(1, 1, width, ((height - 1) * row, 0, 0, 0)))
    if "a negative stride" in traits:
        tiles = plain.tiles._replace(offsets=((height - 1) * row, 0, 0, 0))
        return replace(plain, tiles=tiles, stride_y=-row)
    if "transposed strides" in traits:
        return replace(plain, stride_y=pixel, stride_x=height * pixel)
    return replace(plain, stride_y=0) if "a stride of 0" in traits else plain


def _with_zero_points(operation: Operation, recipe: Recipe) -> Operation:
    first, second = (_ZERO_POINTS.get(dtype, 0) for dtype in _dtypes(operation))
    result = _ZERO_POINTS.get(operation.clamped_dtype, 0)
    if operation.kind not in _QUANTISED and not recipe["summed_zero_point"]:
        first = second = result = 0
    return operation.but(
        ifm_zero_point=300 if recipe.get("wide_ifm_zero_point") else first,
        ifm2_zero_point=second if operation.ifm2_dtype and first else 0,
        ofm_zero_point=300 if recipe.get("wide_ofm_zero_point") else result,
    )


def _with_operand_scales(operation: Operation, recipe: Recipe) -> Operation:
    if recipe.get("scaled_operands"):
        is_sum = operation.kind in _SUMS and operation.ifm_dtype != "int32"
        gain = (
            (15 if operation.ifm_dtype == "int16" else 20)
            * is_sum
            * bool(recipe.get("output_scale"))
        )
        whole = Scale(1 << 30, 30 - gain + bool(gain))
        return operation.but(
            scale_a=whole, scale_b=_fraction(bool(gain) - gain), operand_gain_bits=gain
        )
    if rounding := recipe["one_scaled"]:
        gain = 15 if operation.ifm_dtype == "int16" else 20
        scaling = OperandScaling.A
        return operation.but(
            operand_scaling=scaling, scale_a=_fraction(1 - gain), operand_rounding=rounding
        )
    return operation


def _fraction(shift: int, bits: int = 31) -> Scale:
    """Somewhat less than 2**-shift."""
    return Scale(round(_FRACTION * 2**bits), bits + shift)


def _dtypes(operation: Operation) -> tuple[str, str]:
    return operation.ifm_dtype, operation.ifm2_dtype or operation.ifm_dtype


def _room(operation: Operation) -> float:
    """How far from its zero point a result may lie."""
    if operation.activation in CURVES:
        return _CURVE_INPUT
    high = type_range(operation.clamped_dtype)[1]
    return min(high - abs(operation.ofm_zero_point), 1 << 30)


def _noises(operation: Operation, quieter: int) -> list[_Noise]:
    """For both inputs, around their zero points."""
    kind, noises = operation.kind, []
    zero_points = operation.ifm_zero_point, operation.ifm2_zero_point
    for dtype, zero_point in zip(_dtypes(operation), zero_points, strict=True):
        bits = 2 if kind in COMPARISONS else max(_NOISE_BITS[ELEMENT_BYTES[dtype]] - quieter, 1)
        least, most = type_range(dtype)
        low = min(max(zero_point - (1 << bits - 1), least), most + 1 - (1 << bits))
        noises.append(_Noise(low, 1 << bits))
    if kind in (*_SHIFTS, Kind.DIV):  # by a little, and never by zero
        noises[not operation.reversed_operands] = _Noise(1, 4)
    return noises


def _filter(step: NpuStep) -> Filter | None:
    """Unscaled. Two different weights take little flash, and still make every tap count."""
    operation, channels = step.operation, step.computed.depth
    if operation.kind not in WEIGHTED:
        return None
    depth = step.ifm.shape.depth if operation.kind is Kind.CONV else 1
    shape = channels, operation.window.height, operation.window.width, depth
    weights = Stimulus(shape, "int16", 2, 0, 2, 0).values() * 3 - 1
    if step.sparse:
        weights[..., 1::2] = 0
    bias = np.arange(channels, dtype=np.int64) * 5 - 40
    return Filter(shape, weights, bias, np.ones_like(bias), np.zeros_like(bias))


def _peak(step: NpuStep, filter: Filter | None, noises: list[_Noise]) -> float:
    """About the largest magnitude of a result before it is scaled."""
    operation = step.operation
    first, *second = (
        Stimulus(each.shape, dtype, 0x1_0000 * each.buffer, *noise, 0).values()
        for each, dtype, noise in zip(step.inputs, _dtypes(operation), noises, strict=False)
    )
    raw = operation.but(ofm_dtype="int64", ofm_zero_point=0, activation=Activation.NONE)
    other = second[0] if second else None
    results = compute(raw, first, step.computed, padding=step.padding, ifm2=other, filter=filter)
    return float(np.abs(results).max())
