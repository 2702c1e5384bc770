"""Operators as a user's model states them. Every front end ends here.

A layer's arithmetic is data: exact on integers, and then a `Rescale` to the result. Where that is
left out it is TFLite's, by the quantisation of the layer's tensors. Feature maps are NHWC.
`cascader.legalize` turns each layer into the NPU operations that it really takes.
"""

import math
from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from cascader.operators.geometry import NO_PADDING, Extents, Padding, Window, broadcast
from cascader.operators.npu import UNIT, Rounding, Scale


class Quantization(Struct, frozen=True):
    """real = scale * (stored - zero point), with one entry, or one per index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0

    @property
    def scale(self) -> float:
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return self.zero_points[0]


class Fused(StrEnum):
    """An activation applied to a layer's result."""

    NONE = auto()
    RELU = auto()
    RELU6 = auto()
    RELU_N1_TO_1 = auto()
    RELU_0_TO_1 = auto()
    TANH = auto()


class Rescale(Struct, frozen=True):
    """A layer's arithmetic in integers. It stands for `fused` and for the tensors' scales.

    result = clamp(round(accumulator * scale) + output zero point). The input zero point comes off
    each element that is read, and weights count from their own.
    """

    scales: tuple[Scale, ...] = (UNIT,)  # one, or one per output channel
    rounding: Rounding = Rounding.NATURAL
    input_zero_point: int = 0
    output_zero_point: int = 0
    clamp: tuple[int, int] | None = None

    @property
    def lowest_terms(self) -> Scale:
        """The first scale, reduced. Two roundings would notice that, so they keep theirs."""
        multiplier, shift = scale = self.scales[0]
        if self.rounding is not Rounding.NATURAL or not multiplier:
            return scale
        twos = min((multiplier & -multiplier).bit_length() - 1, shift)
        return Scale(multiplier >> twos, shift - twos)

    @property
    def is_unscaled(self) -> bool:
        return len(self.scales) == 1 and self.lowest_terms == UNIT

    @property
    def only_clamps(self) -> bool:
        return self.is_unscaled and not (self.input_zero_point or self.output_zero_point)


AS_IS = Rescale()


class Operator(Struct, frozen=True):
    """A description, which the registry knows by `op_name`. An input left out has the shape ()."""

    @property
    def op_name(self) -> str:
        return "opaque"

    def result_shape(self, *inputs: Extents) -> Extents:
        raise NotImplementedError(f"the shape of its result is a parameter of {self.op_name}")

    def count_macs(self, result: Extents, *inputs: Extents) -> int:
        return 0


class Elementwise(Operator, frozen=True):
    def result_shape(self, *inputs: Extents) -> Extents:
        return broadcast(*inputs)


class Convolution(Operator, frozen=True):
    window: Window
    padding: Padding = NO_PADDING
    fused: Fused = Fused.NONE
    rescale: Rescale | None = None
    weight_zero_point: int = 0  # of computed weights whose tensor states none


class Conv2D(Convolution, frozen=True):
    """Inputs: feature map, OHWI weights (I is smaller for a grouped one), optional bias."""

    op_name = "conv2d"

    def result_shape(self, *inputs: Extents) -> Extents:
        return self.window.slid(inputs[0], self.padding, depth=inputs[1][0])

    def count_macs(self, result: Extents, *inputs: Extents) -> int:
        return math.prod(result) * math.prod(inputs[1][1:])


class DepthwiseConv2D(Convolution, frozen=True):
    """Inputs: feature map, 1HWO weights, optional bias. O is input depth times multiplier."""

    op_name = "depthwise_conv2d"

    def result_shape(self, *inputs: Extents) -> Extents:
        return self.window.slid(inputs[0], self.padding, depth=inputs[1][-1])

    def count_macs(self, result: Extents, *inputs: Extents) -> int:
        return math.prod(result) * self.window.height * self.window.width


class TransposeConv2D(Convolution, frozen=True):
    """Inputs: feature map, OHWI weights, optional bias. `padding` is cropped from the result."""

    op_name = "transpose_conv2d"

    def count_macs(self, result: Extents, *inputs: Extents) -> int:
        return math.prod(inputs[0]) * math.prod(inputs[1][:-1])


class Dense(Operator, frozen=True):
    """Inputs: a tensor read as rows of I elements, OI weights, optional bias."""

    op_name = "dense"
    fused: Fused = Fused.NONE
    rescale: Rescale | None = None

    def count_macs(self, result: Extents, *inputs: Extents) -> int:
        return math.prod(result) * math.prod(inputs[1][1:])


class BatchMatMul(Operator, frozen=True):
    """Matrix products over the last two axes. An adjoint operand is transposed first."""

    op_name = "batch_matmul"

    adjoint_a: bool = False
    adjoint_b: bool = False
    rescale: Rescale | None = None  # whose input zero point is the first input's
    second_zero_point: int = 0  # with `rescale`
    permutation: tuple[int, ...] = ()  # if given, the order in which the second input is read

    def result_shape(self, *inputs: Extents) -> Extents:
        a, b = inputs
        return (*broadcast(a[:-2], b[:-2]), a[self.adjoint_a - 2], b[-1 - self.adjoint_b])

    def count_macs(self, result: Extents, *inputs: Extents) -> int:
        return math.prod(result) * inputs[0][-1 - self.adjoint_a]


class Reduction(StrEnum):
    MAX = auto()
    MIN = auto()
    MEAN = auto()
    SUM = auto()
    ARG_MAX = auto()


class Pool2D(Operator, frozen=True):
    """MAX or MEAN over a window. Padding takes no part in either."""

    reduction: Reduction
    window: Window
    padding: Padding = NO_PADDING
    fused: Fused = Fused.NONE
    # With a scale, that is of a MEAN's sum. Without, it is divided, with halves away from zero.
    rescale: Rescale | None = None

    @property
    def op_name(self) -> str:
        return "max_pool2d" if self.reduction is Reduction.MAX else "avg_pool2d"

    def result_shape(self, *inputs: Extents) -> Extents:
        return self.window.slid(inputs[0], self.padding, depth=inputs[0][-1])


class Reduce(Operator, frozen=True):
    reduction: Reduction
    axes: tuple[int, ...]  # ascending and not negative
    rescale: Rescale | None = None  # of the sum, for a MEAN too

    @property
    def op_name(self) -> str:
        return "reduce_" * (self.reduction in (Reduction.MAX, Reduction.MIN)) + self.reduction


class BinaryFunction(StrEnum):
    ADD = auto()
    SUB = auto()
    MUL = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    SQUARED_DIFFERENCE = auto()
    PRELU = auto()
    DIV = auto()  # of integers, towards zero
    SHIFT_LEFT = auto()  # which drops the bits that leave the input's type
    SHIFT_RIGHT = auto()  # with halves up
    SHIFT_DOWN = auto()  # to the right, rounding down
    SHIFT_ZEROS_IN = auto()  # to the right, as if the input had no sign
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()


class Binary(Elementwise, frozen=True):
    """Two inputs, broadcast as NumPy does."""

    function: BinaryFunction
    fused: Fused = Fused.NONE
    rescale: Rescale | None = None
    # With `rescale`, each input is first brought to int32 by its own.
    operands: tuple[Rescale, ...] = (AS_IS, AS_IS)
    gain_bits: int = 0  # by which an input, less its zero point, is shifted left before its scale

    @property
    def op_name(self) -> str:
        return {"sub": "subtract", "mul": "multiply"}.get(self.function, self.function.value)


class UnaryFunction(StrEnum):
    QUANTIZE = auto()  # only the change of type and scale, and the fused activation
    ABS = auto()
    LEAKY_RELU = auto()
    LOGISTIC = auto()
    TANH = auto()
    HARD_SWISH = auto()
    EXP = auto()
    LOG = auto()
    SQRT = auto()
    RSQRT = auto()
    GELU = auto()
    GELU_TANH = auto()
    ELU = auto()
    NEG = auto()
    NEG_STORED = auto()  # of the integers, whatever their scales; the least stays as it is
    CLZ = auto()  # the leading zeros of int32
    FROM_UNSIGNED = auto()  # a rescale of bytes that hold unsigned numbers, whatever their type
    TO_UNSIGNED = auto()
    LOOKUP = auto()  # known by its table alone


class Unary(Elementwise, frozen=True):
    """A lone RELU is QUANTIZE with `fused` set."""

    function: UnaryFunction
    fused: Fused = Fused.NONE
    alpha: float = 0.0  # of LEAKY_RELU
    rescale: Rescale | None = None  # QUANTIZE may have a scale for each index of the last axis
    operands: tuple[Rescale, ...] = (AS_IS,)  # as for `Binary`; all of an unsigned rescale
    # It stands for the function. Of 8 bits: the result for each value, from the least. Of int16:
    # 513 even knots, between which `rescale` gets the straight line with 7 bits of fraction.
    table: tuple[int, ...] = ()

    @property
    def op_name(self) -> str:
        if self.function is UnaryFunction.QUANTIZE and self.fused is not Fused.NONE:
            return self.fused.value
        return "gelu" if self.function is UnaryFunction.GELU_TANH else self.function.value


class LogicFunction(StrEnum):
    EQUAL = auto()
    NOT_EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    LOGICAL_AND = auto()
    LOGICAL_OR = auto()
    LOGICAL_NOT = auto()
    REDUCE_ALL = auto()
    REDUCE_ANY = auto()
    SELECT_V2 = auto()
    CAST = auto()


class Logic(Elementwise, frozen=True):
    """An operator that only the U85 has, most on booleans or bare integers. Inputs broadcast."""

    function: LogicFunction
    axes: tuple[int, ...] = ()  # of a reduction

    @property
    def op_name(self) -> str:
        return self.function.value


class Softmax(Operator, frozen=True):
    """Over the last axis."""

    op_name = "softmax"
    beta: float = 1.0
    # They stand for `beta` on 8 bits: in Q0.31, from 255 steps below a row's maximum up to that.
    exponentials: tuple[int, ...] = ()

    def result_shape(self, *inputs: Extents) -> Extents:
        return inputs[0]


class SampleGrid(NamedTuple):
    """Along one axis, output `o` lies `(first + o * step) / parts` pixels into the input."""

    parts: int
    step: int
    first: int


class Resize(Operator, frozen=True):
    """To the height and width of the output tensor."""

    bilinear: bool
    align_corners: bool = False
    half_pixel_centers: bool = False
    grids: tuple[SampleGrid, SampleGrid] | None = None  # which stand for those two
    rescale: Rescale | None = None  # with grids, of a bilinear sum that is `parts` times too large

    @property
    def op_name(self) -> str:
        return "resize_bilinear" if self.bilinear else "resize_nearest"


class Lstm(Operator, frozen=True):
    """A sequence LSTM. Inputs are TFLite's 24, with None for those left out."""

    op_name = "lstm"
    time_major: bool
    cell_clip: float
    projection_clip: float
    fused: Fused
    intermediates: tuple[Quantization | None, ...]

    def result_shape(self, *inputs: Extents) -> Extents:
        return (*inputs[0][:2], inputs[8][1])

    def count_macs(self, result: Extents, *inputs: Extents) -> int:
        matrices = (*inputs[1:9], *inputs[16:17])  # the gates' and the projection's
        return math.prod(inputs[0][:-1]) * sum(math.prod(m) for m in matrices if len(m) == 2)


class Structural(Operator, frozen=True):
    """It only moves elements."""


class Reshape(Structural, frozen=True):
    """The same elements in the same order, in the shape of the output tensor."""

    op_name = "reshape"


class Slice(Structural, frozen=True):
    """Per input axis, `size` elements from `begin`, `step` apart. The output may drop unit axes."""

    op_name = "slice"
    begin: tuple[int, ...]
    size: tuple[int, ...]
    step: tuple[int, ...]


class Split(Structural, frozen=True):
    """One output for each of `sizes`. Outputs may drop the axis where their size is 1."""

    op_name = "split"
    axis: int
    sizes: tuple[int, ...]


class Concatenate(Structural, frozen=True):
    """Along an axis of the output. Inputs that lack the axis are stacked."""

    op_name = "concatenate"
    axis: int
    fused: Fused = Fused.NONE


class Pad(Structural, frozen=True):
    """Per axis, elements before and after. `value` None pads with the zero point."""

    op_name = "pad"
    widths: tuple[tuple[int, int], ...]
    value: int | float | None = None
    mirror: str | None = None  # "reflect" or "symmetric", as NumPy names them

    def result_shape(self, *inputs: Extents) -> Extents:
        return tuple(n + sum(pair) for n, pair in zip(inputs[0], self.widths, strict=True))


class Transpose(Structural, frozen=True):
    """Reads the input as `shape`, if given, and writes the result in the output's own shape."""

    op_name = "transpose"
    permutation: tuple[int, ...]
    shape: tuple[int, ...] | None = None

    def result_shape(self, *inputs: Extents) -> Extents:
        return tuple((self.shape or inputs[0])[axis] for axis in self.permutation)


class SpaceToBatch(Operator, frozen=True):
    """Pads height and width, then makes a batch of each position within a block."""

    block: tuple[int, int]
    padding: Padding


class BatchToSpace(Operator, frozen=True):
    """Interleaves batches into blocks, then crops height and width."""

    block: tuple[int, int]
    crops: Padding


class Tile(Structural, frozen=True):
    op_name = "tile"
    multiples: tuple[int, ...]

    def result_shape(self, *inputs: Extents) -> Extents:
        return tuple(n * times for n, times in zip(inputs[0], self.multiples, strict=True))


class Gather(Structural, frozen=True):
    """The slices at `indices` along `axis`.

    Each position in the first `batch_axes` axes has its own equal share of the indices, in order.
    The second input holds the indices too, for the CPU reads them from flash.
    """

    op_name = "gather"
    axis: int
    indices: tuple[int, ...]
    batch_axes: int = 0


class Lookup(Operator, frozen=True):
    """The rows of the first input that the second names at run time.

    Each of `batches` has an equal share of the rows and of the indices. Only sizes matter, and
    no shapes.
    """

    op_name = "gather_rows"
    batches: int = 1


class Scatter(Structural, frozen=True):
    """Slice i of the first input goes to `indices[i]`, which differ. The rest is stored as 0.

    An index counts the positions in the output's first `axes` axes, row-major. The second input is
    as for `Gather`.
    """

    op_name = "scatter_nd"
    indices: tuple[int, ...]
    axes: int = 1


class Opaque(Operator, frozen=True):
    """An operator that only the CPU can run."""

    reason: str
    macs: int = 0

    def count_macs(self, result: Extents, *inputs: Extents) -> int:
        return self.macs
