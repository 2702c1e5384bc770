"""The commands that every family has in the same form, and the settings made of those alone.

Sizes are given as they are: the fields subtract the one that Arm's names show as `_M1`.
"""

from collections.abc import Iterator
from typing import Any

from cascader.backends.command_set import Command, CommandSet, Field
from cascader.device.memory import Layout
from cascader.operators.geometry import Padding, Shape, Window
from cascader.operators.npu import ELEMENT_BYTES, Kind, Traversal, Upscale

ADDRESS, REGION = Field(0, 40), Field(0, 3)
SIZE, ELEMENT = Field(0, 16, least=1), Field(0, 16, signed=True)
LAYOUT = Field(6, 2, (Layout.NHWC, Layout.NHCWB16))
ELEMENTWISES = (
    *(Kind.MUL, Kind.ADD, Kind.SUB, Kind.MIN, Kind.MAX),
    *(Kind.LRELU, Kind.ABS, Kind.CLZ, Kind.SHR, Kind.SHL),
)


def flag(bit: int) -> Field:
    return Field(bit, 1, (False, True))


def feature_maps(stride: Field) -> Iterator[Command]:
    """Each has the codes from which its two groups of registers count."""
    for name, short, long in (
        ("IFM", 0x100, 0x4000),
        ("IFM2", 0x180, 0x4080),
        ("OFM", 0x110, 0x4010),
    ):
        yield Command(f"{name}_ZERO_POINT", short + 8 + (name != "OFM"), ELEMENT)
        for code, extent in enumerate(("WIDTH0", "HEIGHT0", "HEIGHT1"), start=short + 10):
            yield Command(f"{name}_{extent}", code, SIZE)
        yield Command(f"{name}_REGION", short + 15, REGION)
        for tile in range(4):
            yield Command(f"{name}_BASE{tile}", long + tile, ADDRESS)
        for code, axis in enumerate("XYC", start=long + 4):
            yield Command(f"{name}_STRIDE_{axis}", code, stride)


def stream(name: str, code: int, length_bits: int = 32) -> Iterator[Command]:
    yield Command(f"{name}_BASE", code, ADDRESS)
    yield Command(f"{name}_LENGTH", code + 1, Field(0, length_bits))


_KERNEL_STRIDE = Command(
    "KERNEL_STRIDE",
    0x0122,
    x_low=Field(0, 1),  # the bits of the stride less one
    y_low=Field(1, 1),
    x_high=Field(6, 1),
    y_high=Field(9, 1),
    dilation_x=Field(3, 1, least=1),
    dilation_y=Field(4, 1, least=1),
    traversal=Field(2, 1, (Traversal.DEPTH_FIRST, Traversal.PART_KERNEL)),
    small_pieces=flag(5),
)
COMMANDS = (
    Command("OP_STOP", 0x0000, mask=Field(0, 16)),
    Command("OP_IRQ", 0x0001, mask=Field(0, 16)),
    Command("OP_DEPTHWISE", 0x0003, kind=Field(0, 0, (Kind.DEPTHWISE,))),
    Command("OP_DMA_START", 0x0010),
    Command("OP_DMA_WAIT", 0x0011, Field(0, 2)),
    Command("OP_PMU_MASK", 0x0013, flag(0)),
    Command("IFM_PAD_TOP", 0x0100, Field(0, 7)),
    Command("IFM_PAD_LEFT", 0x0101, Field(0, 7)),
    Command("IFM_PAD_RIGHT", 0x0102, Field(0, 8)),
    Command("IFM_PAD_BOTTOM", 0x0103, Field(0, 8)),
    Command("IFM_DEPTH", 0x0104, SIZE),
    Command("IFM_UPSCALE", 0x0107, Field(0, 2, (Upscale.NONE, Upscale.NEAREST, Upscale.ZEROS))),
    Command("OFM_WIDTH", 0x0111, SIZE),
    Command("OFM_HEIGHT", 0x0112, SIZE),
    Command("OFM_DEPTH", 0x0113, SIZE),
    Command("OFM_BLK_WIDTH", 0x0115, Field(0, 7, least=1)),
    Command("OFM_BLK_HEIGHT", 0x0116, Field(0, 7, least=1)),
    Command("OFM_BLK_DEPTH", 0x0117, Field(0, 10, least=1)),
    Command("KERNEL_WIDTH", 0x0120, SIZE),  # dilated; for a resize, that of the input
    Command("KERNEL_HEIGHT", 0x0121, SIZE),
    _KERNEL_STRIDE,
    Command("ACTIVATION_MIN", 0x0126, ELEMENT),
    Command("ACTIVATION_MAX", 0x0127, ELEMENT),
    Command("WEIGHT_REGION", 0x0128, REGION),
    *stream("WEIGHT", 0x4020),
    *stream("WEIGHT1", 0x4090),
    Command("SCALE_REGION", 0x0129, REGION),
    *stream("SCALE", 0x4022, length_bits=20),
    Command("BLOCKDEP", 0x012F, Field(0, 3)),
    Command("DMA0_SIZE0", 0x0132, Field(0, 16)),
    Command("DMA0_SIZE1", 0x0133, Field(0, 16)),
    Command("DMA0_SRC", 0x4030, ADDRESS),
    Command("DMA0_DST", 0x4031, ADDRESS),
    Command("DMA0_LEN", 0x4032, ADDRESS),
)
PADS = [f"IFM_PAD_{side.upper()}" for side in Padding._fields]
_SIZES = [f"{box}_{axis.upper()}" for box in ("OFM", "OFM_BLK") for axis in Shape._fields]


def sizes(computed: Shape, block: Shape, padding: Padding | None) -> dict[str, int]:
    return dict(zip(_SIZES + PADS, computed + block + (padding or ()), strict=False))


def element(dtype: str) -> dict[str, Any]:
    """The fields of a precision register that give a type."""
    return {"signed": not dtype.startswith("u"), "bits": 8 * ELEMENT_BYTES[dtype]}


def broadcast_axes(operand: Shape | None, computed: Shape) -> int:
    """Bits 0, 1 and 2 stand for height, width and depth."""
    pairs = zip(operand or computed, computed, strict=True)
    return sum((own != full) << axis for axis, (own, full) in enumerate(pairs))


def window(window: Window, traversal: Traversal) -> dict[str, int]:
    if max(window.stride_y, window.stride_x) > 3:
        raise OverflowError("the NPU cannot take a stride above 3")
    (y_high, y_low), (x_high, x_low) = (
        divmod(window.stride_y - 1, 2),
        divmod(window.stride_x - 1, 2),
    )
    fields = x_low, y_low, x_high, y_high, window.dilation_x, window.dilation_y, traversal
    spans = {"KERNEL_HEIGHT": window.span_y, "KERNEL_WIDTH": window.span_x}
    return {**spans, "KERNEL_STRIDE": _KERNEL_STRIDE.pack(*fields)}


def start_of(commands: CommandSet, kind: Kind) -> dict[str, int]:
    """The command that starts an operation of this kind."""
    for command in commands.values():
        if "kind" in command.fields and kind in command.fields["kind"].meanings.values():
            return {command.name: command.pack(kind)}
    raise OverflowError(f"the NPU has no {kind}")
