"""A U85 command stream, read into steps.

Operations come out as `operations.native` gives ours. An elementwise one has its larger operand
first, as on the U55, whichever registers held it. The operations of a chain run block by block
together, and so make one step.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.backends.decoding import Registers, as_value_of
from cascader.backends.payload import Payload
from cascader.backends.regions import Locate
from cascader.backends.u85.commands import COMMANDS, SCALAR, WEIGHT_STREAMS, Whereabouts
from cascader.device.catalogue import load_npu
from cascader.device.memory import Layout
from cascader.errors import InputError
from cascader.operators.geometry import Shape
from cascader.operators.npu import (
    BINARY,
    ELEMENTWISE,
    UNIT,
    WEIGHTED,
    Kind,
    OperandScaling,
    Operation,
    Ratio,
    Resampling,
    Sampling,
    Scale,
    Traversal,
)
from cascader.program.steps import (
    TABLE_BUFFER,
    TABLE_SLOT_BYTES,
    Accumulators,
    DmaStep,
    FeatureMap,
    Indexing,
    Link,
    NpuStep,
    Repeat,
    Span,
    Tiles,
)

_KERNELS = ("OP_CONV", "OP_DEPTHWISE", "OP_POOL", "OP_ELEMENTWISE", "OP_RESIZE")
_NOWHERE = FeatureMap(TABLE_BUFFER, Shape(0, 0, 0), Layout.NHWC, Tiles(0, 0, 0, (0,) * 4), 0, 0, 0)


class _DecodedOperand(NamedTuple):
    dtype: str
    zero_point: int
    storage: Whereabouts
    feature_map: FeatureMap | None = None  # if it is in memory

    @property
    def precedence(self) -> float:
        """The operand with the most is the first input."""
        if self.feature_map:
            return self.feature_map.shape.elements
        return math.inf if self.storage is Whereabouts.CHAINED else 0


class _U85Registers(Registers):
    commands = COMMANDS

    def __init__(self, payload: Payload, locate: Locate) -> None:
        super().__init__(payload, locate)
        self._micro_blocks = {each[:2]: each for each in load_npu(payload.npu).micro_blocks}
        self._head: NpuStep | None = None  # of the chain that is open

    def act(self, name: str, fields: dict[str, Any]) -> NpuStep | DmaStep | None:
        if name in _KERNELS:
            return self._kernel(fields.get("kind", Kind.RESIZE), fields.get("sampling"))
        if self._head is not None:
            raise InputError(f"{name} comes in the middle of a chain")
        return self._dma() if name == "OP_DMA_START" else None

    def _dma(self) -> DmaStep:
        repeats = tuple(
            Repeat(*(self[f"DMA0_{name}{axis}"] for name in ("SIZE", "SRC_STRIDE", "DST_STRIDE")))
            for axis in range(self["DMA0_SRC_REGION"]["repeats"])
        )
        length = self["DMA0_LEN"] * math.prod(repeat.times for repeat in repeats)
        ends = [(self[f"{name}_REGION"], self[name]) for name in ("DMA0_SRC", "DMA0_DST")]
        source, destination = (
            Span(TABLE_BUFFER, address, length)
            if mode["internal"]
            else self._span(mode["region"], address, length)
            for mode, address in ends
        )
        gathers, scatters = (mode["indexed"] for mode, _ in ends)
        indexing = self._indexing(source, repeats, scatters) if gathers or scatters else None
        return DmaStep(source, destination, repeats=repeats, indexing=indexing)

    def _indexing(self, source: Span, repeats: tuple[Repeat, ...], scatters: bool) -> Indexing:
        inner, outer = (*repeats, Repeat(1, 0, 0), Repeat(1, 0, 0))[:2]
        skip = self["DMA0_IDX_SKIP1"] if len(repeats) > 1 else 0
        size = outer.times * (4 * inner.times + skip)
        indices = self._span(self["DMA0_IDX_REGION"], self["DMA0_IDX"], size)
        rows, pitch = self["DMA0_IDX_MAX"] + 1, self[f"DMA0_{'DST' if scatters else 'SRC'}_STRIDE0"]
        reach = (outer.times - 1) * outer.source_stride + (rows - 1) * pitch + self["DMA0_LEN"]
        table = source if scatters else source._replace(length=reach)
        return Indexing(indices, table, rows, pitch, skip, bool(scatters))

    def _kernel(self, kind: Kind, sampling: Sampling | None) -> NpuStep | None:
        computed, precision = self._shape("OFM"), self["OFM_PRECISION"]
        if self._head is not None:
            step = self._linked(self._head, kind, computed)
        elif kind in ELEMENTWISE:
            operation, first, second = self._elementwise(kind, computed)
            if Whereabouts.CHAINED in (first.storage, second and second.storage):
                raise InputError("an operand is chained to nothing")
            step = self._step(operation, first, second)
        else:
            step = self._resize(sampling, computed) if sampling else self._windowed(kind, computed)
        if precision["storage"] is Whereabouts.CHAINED:
            if self["OFM_REGION"] != len(step.chain):
                raise InputError("chaining buffers are not numbered in order")
            self._head = replace(step, ofm=replace(_NOWHERE, shape=computed))
            return None
        if step.stores != (precision["storage"] is Whereabouts.TILES):
            raise InputError("ACC_FORMAT and OFM_PRECISION differ on whether the output is stored")
        self._head = None
        ofm = self._feature_map("OFM", precision["transpose"].stored(computed))
        # An operation on nothing but a scalar reads nothing, and is timed as if it ran in place.
        return replace(step, ifm=ofm if step.ifm is _NOWHERE else step.ifm, ofm=ofm)

    def _step(
        self, operation: Operation, first: _DecodedOperand, second: _DecodedOperand | None
    ) -> NpuStep:
        """With what all kinds have, but no output yet."""
        sums = self["ACC_FORMAT"]
        if sums["micro_block"] not in self._micro_blocks:
            raise InputError("the micro-block is not one of this NPU's")
        return NpuStep(
            operation,
            first.feature_map or _NOWHERE,
            _NOWHERE,
            self._shape("OFM_BLK"),
            second.feature_map if second else None,
            table_slot=self._table_slot(operation),
            block_dependency=self["BLOCKDEP"],
            micro_block=self._micro_blocks[sums["micro_block"]],
            accumulators=sums["start"],
            stores=sums["stores"],
        )

    def _linked(self, head: NpuStep, kind: Kind, computed: Shape) -> NpuStep:
        if kind not in ELEMENTWISE:
            raise InputError(f"a {kind} comes in the middle of a chain")
        operation, first, second = self._elementwise(kind, computed)
        chained = [n for n in ("IFM", "IFM2")[: 1 + (kind in BINARY)] if self._is_chained(n)]
        if {self[f"{name}_REGION"] for name in chained} != {len(head.chain)}:
            raise InputError("a link of a chain does not read the result before it")
        step = self._step(operation, first, second)
        shared = (head.ofm.shape, head.block, head.micro_block, head.block_dependency)
        if (computed, step.block, step.micro_block, step.block_dependency) != shared:
            raise InputError("the links of a chain differ in their shapes or blocks")
        sums = [(s.operation.accumulator_bits, s.accumulators, s.stores) for s in (head, step)]
        link = Link(
            operation.but(accumulator_bits=32),  # which it does not use
            step.ifm2,
            step.table_slot,
            reformats_accumulators=sums[0] != sums[1],
        )
        return replace(head, chain=(*head.chain, link))

    def _is_chained(self, name: str) -> bool:
        return self[f"{name}_PRECISION"]["storage"] is Whereabouts.CHAINED

    def _elementwise(
        self, kind: Kind, computed: Shape
    ) -> tuple[Operation, _DecodedOperand, _DecodedOperand | None]:
        first = self._broadcast_operand("IFM", computed)
        second = self._broadcast_operand("IFM2", computed) if kind in BINARY else None
        names = ("IFM_SCALE", "IFM2_SCALE") if second or kind is Kind.LRELU else ("IFM_SCALE",)
        scales = [Scale(self[name]["multiplier"], self[name]["shift"]) for name in names]
        # A scale without a shift does not round.
        roundings = {(self[n]["rounding"], self[n]["gain_bits"]) for n in names if self[n]["shift"]}
        if len(roundings) > 1:
            raise InputError("the operands round in different ways, which Cascader cannot read")
        fields: dict[str, Any] = {"scale_a": scales[0], "scale_b": (*scales, UNIT)[1]}
        for rounding, gain_bits in roundings:
            fields |= {"operand_rounding": rounding, "operand_gain_bits": gain_bits}
        if second and second.precedence > first.precedence:
            first, second, fields["reversed_operands"] = second, first, True
        if (second or first).storage is Whereabouts.NONE:
            fields["scalar"] = self["SCALAR"]
        return self._operation(kind, first, second, **fields), first, second

    def _broadcast_operand(self, name: str, computed: Shape) -> _DecodedOperand:
        broadcast = self[f"{name}_BROADCAST"]
        if (broadcast == SCALAR) != (self[f"{name}_PRECISION"]["storage"] is Whereabouts.NONE):
            raise InputError(f"{name}_BROADCAST and {name}_PRECISION differ on what is a scalar")
        extents = (1 if broadcast >> axis & 1 else n for axis, n in enumerate(computed))
        return self._operand(name, Shape(*extents))

    def _windowed(self, kind: Kind, computed: Shape) -> NpuStep:
        window, upscale = self._window(), self["IFM_UPSCALE"]
        padding = self._padding()
        shape = self._input_shape(kind, window, padding)
        first, second = self._stored_operand("IFM2" if kind is Kind.RESCALE else "IFM", shape), None
        start = self["ACC_FORMAT"]["start"]
        if kind is Kind.RESCALE:
            if start is not Accumulators.IFM2:
                raise InputError("a pool of no kind does not load its accumulators")
            start = Accumulators.ZERO
        elif kind is Kind.MATMUL:
            second = self._stored_operand("IFM2", Shape(1, computed.depth, shape.depth))
        elif start is Accumulators.IFM2:
            second = self._stored_operand("IFM2", computed)
        operation = self._operation(kind, first, second, window=window, upscale=upscale)
        step = replace(self._step(operation, first, second), padding=padding, accumulators=start)
        if operation.output_scale is None:
            scales = self._span(self["SCALE_REGION"], self["SCALE_BASE"], self["SCALE_LENGTH"])
            step = replace(step, scales=(scales,))
        return self._with_weights(step) if kind in WEIGHTED else step

    def _with_weights(self, step: NpuStep) -> NpuStep:
        is_conv = step.operation.kind is Kind.CONV
        return replace(
            step,
            weights=self._streams(*WEIGHT_STREAMS),
            traversal=self["KERNEL_STRIDE"]["traversal"] if is_conv else Traversal.DEPTH_FIRST,
            sparse=self["WEIGHT_FORMAT"]["sparse"],
            fast_weights=self["WEIGHT_FORMAT"]["fast"],
        )

    def _resize(self, sampling: Sampling, computed: Shape) -> NpuStep:
        block = self._shape("OFM_BLK")
        resampling = Resampling(
            sampling, self._ratio("Y", block.height), self._ratio("X", block.width)
        )
        shape = Shape(self["KERNEL_HEIGHT"], self["KERNEL_WIDTH"], computed.depth)
        first = self._stored_operand("IFM", shape)
        operation = self._operation(Kind.RESIZE, first, None, resampling=resampling)
        phase = self["RESIZE_Y_PHASE"], self["RESIZE_X_PHASE"]
        return replace(self._step(operation, first, None), phase=phase)

    def _ratio(self, axis: str, block: int) -> Ratio:
        outputs, step = self[f"RESIZE_{axis}_OUTPUTS"], self[f"RESIZE_{axis}_STEP"]
        inputs = step["whole"] * outputs + step["remainder"]
        if divmod((block - 1) * inputs, outputs) != (step["block_whole"], step["block_remainder"]):
            raise InputError(f"RESIZE_{axis}_STEP does not suit the block")
        return Ratio(outputs, inputs)

    def _operation(
        self, kind: Kind, first: _DecodedOperand, second: _DecodedOperand | None, **fields: Any
    ) -> Operation:
        precision, scale, dtype = self["OFM_PRECISION"], self["OFM_SCALE"], self._dtype("OFM")
        activation, index, entry = self["ACTIVATION"]["function"]
        if entry not in (None, dtype):
            raise InputError(f"a table of {entry} gives an output of {dtype}")
        if scale["gain_bits"]:
            raise InputError("the output's first rounding is moved, which Cascader cannot read")
        is_global = precision["global_scale"]
        operation = Operation(
            kind,
            first.dtype,
            dtype,
            ifm_zero_point=first.zero_point,
            ofm_zero_point=as_value_of(dtype, self["OFM_ZERO_POINT"]),
            ifm2_dtype=second.dtype if second else None,
            ifm2_zero_point=second.zero_point if second else 0,
            operand_scaling=OperandScaling.EACH,
            output_scale=Scale(scale["multiplier"], scale["shift"]) if is_global else None,
            rounding=scale["rounding"],
            accumulator_bits=self["ACC_FORMAT"]["bits"],
            activation=activation,
            clamp=self._clamp(index or dtype),
            transpose=precision["transpose"],
            reverse=precision["reverse"],
            **fields,
        )
        is_usual = index in (None, operation.clamped_dtype)
        return operation if is_usual else operation.but(index_dtype=index)

    def _clamp(self, dtype: str) -> tuple[int, int] | None:
        if not self["ACTIVATION"]["clamps"]:
            return None
        whole = np.iinfo(dtype)
        low, high = (as_value_of(dtype, self[f"ACTIVATION_{end}"]) for end in ("MIN", "MAX"))
        if whole.bits > 16 and high < low:  # the register has no sign bit to spare
            high &= 0xFFFF
        low, high = max(low, whole.min), min(high, whole.max)
        return None if (low, high) == (whole.min, whole.max) else (low, high)

    def _table_slot(self, operation: Operation) -> int:
        return int(self["ACTIVATION"]["table"] * operation.table_bytes // TABLE_SLOT_BYTES)

    def _operand(self, name: str, shape: Shape) -> _DecodedOperand:
        dtype, storage = self._dtype(name), self[f"{name}_PRECISION"]["storage"]
        zero_point = as_value_of(dtype, self[f"{name}_ZERO_POINT"])
        in_memory = self._feature_map(name, shape) if storage is Whereabouts.TILES else None
        return _DecodedOperand(dtype, zero_point, storage, in_memory)

    def _stored_operand(self, name: str, shape: Shape) -> _DecodedOperand:
        operand = self._operand(name, shape)
        if operand.feature_map is None:
            raise InputError(f"{name} is not in memory, though the operation is not elementwise")
        return operand


decode_steps = _U85Registers.decode_steps
