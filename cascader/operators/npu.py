"""What the NPU computes in one operation, in the hardware's own integer terms.

An `Operation` says nothing of sizes or addresses, so every stripe of a Part shares one, and
those decoded from a command stream have the same form as ours.
"""

import hashlib
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from cascader.operators.geometry import POINT, Shape, Window

ELEMENT_BYTES = {"int8": 1, "uint8": 1, "int16": 2, "uint16": 2, "int32": 4, "int64": 8}


class Kind(StrEnum):
    CONV = auto()
    DEPTHWISE = auto()
    MAX_POOL = auto()
    AVERAGE_POOL = auto()
    REDUCE_SUM = auto()  # over depth
    ADD = auto()
    SUB = auto()
    MUL = auto()
    MIN = auto()
    MAX = auto()
    SHL = auto()
    SHR = auto()
    ABS = auto()
    LRELU = auto()
    CLZ = auto()
    EQ = auto()  # this and the next three give -1 for true, or 1 if not `is_native`
    NE = auto()
    GT = auto()
    GE = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    DIV = auto()  # towards zero
    NOT = auto()
    AND_NOT = auto()  # A and not B
    LSR = auto()  # shifts zeros in
    SUM_POOL = auto()  # leaves any division to the output scale
    MIN_POOL = auto()
    ARGMAX_X = auto()  # this and the next give the position of the greatest tap, times 2**16
    ARGMAX_Y = auto()
    RESCALE = auto()  # loads 32-bit or 48-bit elements as accumulators, and scales those
    MATMUL = auto()  # a 1x1 convolution whose filters are the pixels of a second input, one row
    RESIZE = auto()


UNARY = frozenset({Kind.ABS, Kind.LRELU, Kind.CLZ, Kind.NOT})
COMPARISONS = frozenset({Kind.EQ, Kind.NE, Kind.GT, Kind.GE})
_U85_BINARY = COMPARISONS | {Kind.AND, Kind.OR, Kind.XOR, Kind.AND_NOT, Kind.DIV, Kind.LSR}
BINARY = _U85_BINARY | {Kind.ADD, Kind.SUB, Kind.MUL, Kind.MIN, Kind.MAX, Kind.SHL, Kind.SHR}
ELEMENTWISE = UNARY | BINARY
WEIGHTED = frozenset({Kind.CONV, Kind.DEPTHWISE})
READS_ALL_CHANNELS = frozenset({Kind.CONV, Kind.REDUCE_SUM, Kind.MATMUL})
U85_ONLY = _U85_BINARY | {
    *(Kind.NOT, Kind.SUM_POOL, Kind.MIN_POOL, Kind.ARGMAX_X, Kind.ARGMAX_Y),
    *(Kind.RESCALE, Kind.MATMUL, Kind.RESIZE),
}


class Rounding(StrEnum):
    DOUBLE = auto()  # TFLite's two roundings
    TRUNCATE = auto()
    NATURAL = auto()  # halves go up
    SYMMETRIC = auto()  # halves go away from zero; only the U85 has this and the next two
    DOUBLE_UP = auto()  # two roundings, in both of which halves go up
    FLOOR = auto()


class Upscale(StrEnum):
    """How the input is doubled in height and width before the window slides over it."""

    NONE = auto()
    NEAREST = auto()
    ZEROS = auto()


class Activation(StrEnum):
    NONE = auto()
    TANH = auto()
    SIGMOID = auto()
    TABLE = auto()


class OperandScaling(StrEnum):
    """How ADD and SUB bring their operands to one scale. A and B follow any reversal."""

    BOTH = auto()  # 16-bit multipliers on A and B
    A = auto()  # `scale_a` on A; B is only shifted
    B = auto()  # `scale_a` on B; A is only shifted
    # The U85's way, for every kind: `scale_a` on A, `scale_b` on B, and then the output scale.
    # LRELU takes `scale_b` for inputs below zero.
    EACH = auto()


class StoredOrder(StrEnum):
    """The computed axes that become the stored height, width and depth. The U85 has all six."""

    HWC = auto()
    WHC = auto()
    HCW = auto()
    WCH = auto()
    CHW = auto()
    CWH = auto()

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """As NumPy's `transpose` takes them, from the computed to the stored."""
        return tuple(map("hwc".index, self.value))

    @cached_property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.value.index, "hwc"))

    def stored(self, computed: Shape) -> Shape:
        return Shape(*(computed[axis] for axis in self.axes))

    def computed(self, stored: Shape) -> Shape:
        return Shape(*(stored[axis] for axis in self.inverse))


class Sampling(StrEnum):
    BILINEAR = auto()
    NEAREST = auto()  # of two that are equally near, the later
    REPLICATE = auto()  # the one at or before the place


class Ratio(NamedTuple):
    """So many outputs for so many inputs, along one axis."""

    outputs: int
    inputs: int


class Resampling(NamedTuple):
    """Output p lies at `(p * inputs + phase) / outputs` of the input, whose edges repeat.

    The result has 16 bits of fraction. A bilinear one is also multiplied by both `outputs`.
    """

    sampling: Sampling
    rows: Ratio
    columns: Ratio


class Traversal(StrEnum):
    """The order in which a convolution consumes its weights."""

    DEPTH_FIRST = auto()
    PART_KERNEL = auto()


class Scale(NamedTuple):
    """The factor `multiplier / 2**shift`."""

    multiplier: int = 1
    shift: int = 0


UNIT = Scale()


class Operation(
    Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, cache_hash=True
):
    """One NPU operation, less its boxes, padding, block and addresses."""

    kind: Kind
    ifm_dtype: str
    ofm_dtype: str
    window: Window = POINT
    upscale: Upscale = Upscale.NONE
    ifm_zero_point: int = 0
    ofm_zero_point: int = 0
    ifm2_dtype: str | None = None
    ifm2_zero_point: int = 0
    scalar: int | None = None  # the second operand, when it is held in a register
    reversed_operands: bool = False  # the second input is operand A
    operand_scaling: OperandScaling = OperandScaling.BOTH
    scale_a: Scale = UNIT
    scale_b: Scale = UNIT
    operand_rounding: Rounding = Rounding.DOUBLE  # of `scale_a`, when it is the only one
    # None: weighted kinds scale per channel, and an average divides by the taps inside the input.
    output_scale: Scale | None = None
    rounding: Rounding = Rounding.DOUBLE
    accumulator_bits: int = 32
    activation: Activation = Activation.NONE
    clamp: tuple[int, int] | None = None  # None: the whole range of the output type
    # The rest is the U85's.
    operand_gain_bits: int = 0  # with EACH, an operand's first rounding is so many bits below 31
    index_dtype: str | None = None  # of a table, if not int8 for int32 and else the output's type
    transpose: StoredOrder = StoredOrder.HWC
    reverse: int | None = None  # the axis along which the output is stored backwards
    resampling: Resampling | None = None

    def but(self, **fields: object) -> "Operation":
        """A copy with other values for `fields`."""
        return structs.replace(self, **fields)

    @property
    def is_native(self) -> bool:
        """Whether it is in the U85's own form, and not in that which all NPUs share."""
        return self.operand_scaling is OperandScaling.EACH

    @property
    def rearranges(self) -> bool:
        """Whether the output is stored in another order than it is computed in."""
        return self.transpose is not StoredOrder.HWC or self.reverse is not None

    @property
    def clamped_dtype(self) -> str:
        """The type to which a result is clamped: that of the output, or of a table's index."""
        if self.activation is not Activation.TABLE:
            return self.ofm_dtype
        return self.index_dtype or ("int8" if self.ofm_dtype == "int32" else self.ofm_dtype)

    @property
    def table_bytes(self) -> int:
        """The size of the lookup table that it reads. The U85 keeps tanh and sigmoid in one."""
        if self.activation is not Activation.TABLE:
            return 2048 if self.is_native and self.activation is not Activation.NONE else 0
        is_direct = ELEMENT_BYTES[self.clamped_dtype] == 1
        return 256 * ELEMENT_BYTES[self.ofm_dtype] if is_direct else 2048


class Filter(Struct, frozen=True, eq=False, dict=True, weakref=True):
    """The constants of a convolution or depthwise operation, as the hardware takes them."""

    shape: tuple[int, int, int, int]  # OHWI; I is 1 for depthwise
    weights: NDArray[np.int16] | None  # less their zero point; None while values are unknown
    bias: NDArray[np.int64]  # this and the next two have one entry per output channel
    multipliers: NDArray[np.int64]
    shifts: NDArray[np.int64]
    assumed_ratio: float = 1.0  # encoded bytes per weight, used only when `weights` is None

    @cached_property
    def weights_key(self) -> bytes:
        """Equal for equal weights, so that they are encoded and stored once."""
        if self.weights is None:
            return id(self).to_bytes(8)
        return hashlib.sha1(repr(self.shape).encode() + self.weights.tobytes()).digest()
