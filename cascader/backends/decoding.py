"""What reading a command stream is like for every family.

Commands set registers, which keep their values, or start an operation on the values then set.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from msgspec.structs import replace

from cascader.backends.command_set import Command, CommandSet
from cascader.backends.jumps import Branch, with_jumps
from cascader.backends.payload import Payload
from cascader.backends.regions import Locate
from cascader.backends.shared_commands import PADS
from cascader.device.memory import BRICK, Layout
from cascader.errors import InputError
from cascader.integers import ceil_div
from cascader.operators.geometry import Padding, Shape, Window
from cascader.operators.npu import ELEMENT_BYTES, READS_ALL_CHANNELS, Kind, Upscale
from cascader.operators.reach import Reach
from cascader.program.steps import DmaStep, FeatureMap, NpuStep, Span, Tiles

_WAITS = {"OP_DMA_WAIT": "dma_wait", "OP_KERNEL_WAIT": "kernel_wait"}


def as_value_of(dtype: str, value: int) -> int:
    return value & 0xFFFF if dtype == "uint16" else value


class Registers(dict[str, Any], ABC):
    """The fields of each register that has been set, or its value if it has only that."""

    commands: ClassVar[CommandSet]

    def __init__(self, payload: Payload, locate: Locate) -> None:
        super().__init__()
        self._payload, self._locate = payload, locate

    def __missing__(self, name: str) -> Any:
        raise InputError(f"register {name} has never been set")

    @abstractmethod
    def act(self, name: str, fields: dict[str, Any]) -> NpuStep | DmaStep | None:
        """The step that an OP_ command completes, if any."""

    @classmethod
    def decode_steps(cls, payload: Payload, locate: Locate) -> list[NpuStep | DmaStep]:
        """A step is charged the commands since the one before it, and the last also the stop."""
        registers, commands = cls(payload, locate), list(cls.commands.read(payload.commands))
        targets = {each.unpack(n)["target"] for each, n, _ in commands if each.name == "OP_BRANCH"}
        steps: list[NpuStep | DmaStep] = []
        starts: list[int] = []
        branches: dict[int, Branch] = {}
        waits: dict[str, Any] = {}
        charged = 0
        for command, value, end in commands:
            if end - command.size in targets:  # what they held depends on the way here
                registers.clear()
            try:
                step = registers._obey(command, value, waits)
            except InputError as error:
                raise InputError(f"in the command at byte {end - command.size}, {error}") from None
            if step is not None:
                steps.append(replace(step, command_bytes=end - charged, **waits))
                starts.append(charged)
                waits, charged = {}, end
            elif command.name == "OP_BRANCH":
                is_second = any(
                    each.conditional and each.end == charged for each in branches.values()
                )
                if not is_second and waits != dict.fromkeys(_WAITS.values(), 0):
                    raise InputError(f"the branch before byte {end} leaves work in flight")
                branches[charged] = Branch(**command.unpack(value), end=end)
                waits, charged = {}, end
            elif command.name == "OP_STOP":
                steps = with_jumps(steps, [*starts, charged], branches)
                if steps:
                    last = steps.pop()
                    steps.append(replace(last, command_bytes=last.command_bytes + end - charged))
                return steps
        raise InputError("its command stream never stops")

    def _obey(
        self, command: Command, value: int, waits: dict[str, int]
    ) -> NpuStep | DmaStep | None:
        name, fields = command.name, command.unpack(value)
        if name in _WAITS:
            waits[_WAITS[name]] = min(value, waits.get(_WAITS[name], value))
        elif name.startswith("OP_"):
            return self.act(name, fields)
        else:
            self[name] = fields.get("value", fields)
        return None

    def _dtype(self, name: str) -> str:
        precision = self[f"{name}_PRECISION"]
        dtype = f"{'' if precision['signed'] else 'u'}int{precision['bits']}"
        if dtype not in ELEMENT_BYTES:
            raise InputError(f"a feature map has elements of {dtype}")
        return dtype

    def _shape(self, name: str) -> Shape:
        return Shape(*(self[f"{name}_{axis}"] for axis in ("HEIGHT", "WIDTH", "DEPTH")))

    def _span(self, region: int, address: int, length: int) -> Span:
        buffer, base = self._locate(region, address)
        return Span(buffer, base + address, length)

    def _streams(self, *names: str) -> tuple[Span, ...]:
        """Those that are not empty. All are in the region of the first."""
        return tuple(
            self._span(self[f"{names[0]}_REGION"], self[f"{name}_BASE"], self[f"{name}_LENGTH"])
            for name in names
            if self.get(f"{name}_LENGTH")
        )

    def _padding(self) -> Padding:
        return Padding(*map(self.__getitem__, PADS))

    def _window(self) -> Window:
        fields = self["KERNEL_STRIDE"]
        if fields["small_pieces"]:
            raise InputError("the kernel is cut into 4x4 pieces, which Cascader cannot read")
        return Window(
            height=ceil_div(self["KERNEL_HEIGHT"], fields["dilation_y"]),
            width=ceil_div(self["KERNEL_WIDTH"], fields["dilation_x"]),
            stride_y=1 + fields["y_low"] + 2 * fields["y_high"],
            stride_x=1 + fields["x_low"] + 2 * fields["x_high"],
            dilation_y=fields["dilation_y"],
            dilation_x=fields["dilation_x"],
        )

    def _input_shape(self, kind: Kind, window: Window, padding: Padding) -> Shape:
        """No register holds the input's height or width: they follow from the output's."""
        rows, columns, depth = self._shape("OFM")
        factor = 1 if self["IFM_UPSCALE"] is Upscale.NONE else 2
        height = Reach(0, window.stride_y, window.span_y - padding.top - padding.bottom, 0, factor)
        width = Reach(0, window.stride_x, window.span_x - padding.left - padding.right, 0, factor)
        depth = self["IFM_DEPTH"] if kind in READS_ALL_CHANNELS else depth
        return Shape(max(height.size_for(rows), 0), max(width.size_for(columns), 0), depth)

    def _stride(self, name: str) -> int:
        return int(self[name])

    def _feature_map(self, name: str, shape: Shape) -> FeatureMap:
        height0, height1, width0 = (self[f"{name}_{n}"] for n in ("HEIGHT0", "HEIGHT1", "WIDTH0"))
        buffer, base = self._locate(self[f"{name}_REGION"], self[f"{name}_BASE0"])
        wide = shape.width > width0
        used = (True, wide, shape.height > height0, wide and shape.height > height1)
        first, right, below, corner = (
            base + self[f"{name}_BASE{tile}"] if is_used else 0 for tile, is_used in enumerate(used)
        )
        tiles = Tiles(height0, height1, width0, (first, right, below, corner))
        y, x, c = (self._stride(f"{name}_STRIDE_{axis}") for axis in "YXC")
        size, layout = ELEMENT_BYTES[self._dtype(name)], self[f"{name}_PRECISION"]["layout"]
        # Each layout fixes one stride, whatever its register holds.
        strides = (y, BRICK * size, c) if layout is Layout.NHCWB16 else (y, x, size)
        return FeatureMap(buffer, shape, layout, tiles, *strides)
