"""The sequence LSTM, unrolled in time, in the arithmetic of TFLite Micro's integer kernel."""

import math
from typing import NamedTuple

from cascader.graph.part import EthosuPart
from cascader.legalize.building import stating
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import quantization_of, quantize_scale
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import activations, dense, elementwise, filters
from cascader.operators.layers import Fused, Lstm, Quantization
from cascader.operators.npu import Activation, Kind, Operation, Scale

DIFFERENCE = (
    "the gates use the 16-bit sigmoid and tanh of TFLite Micro's LSTM, "
    "which LiteRT's LSTM computes another way"
)

# Where TFLite lists the operands. Each group is in the order input, forget, cell, output.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _HIDDEN, _CELL = 1, 5, 12, 18, 19
_UNSUPPORTED = {
    "peepholes": (9, 10, 11),
    "a projection": (16, 17),
    "normalisation": (20, 21, 22, 23),
}

_GATE_INPUT = Quantization((2**-12,), (0,))
_GATE_SCALE = 2**-15


class _Gate(NamedTuple):
    from_input: filters.Weighted
    from_hidden: filters.Weighted
    activation: Activation


@legalizes(Lstm.op_name)
def lstm(builder: Builder) -> None:
    layer = builder.operator(Lstm)
    _require_plain(builder, layer)
    source, result = Strided.of(builder.input()), Strided.of(builder.output)
    if not layer.time_major:
        source, result = source.permuted((1, 0, 2)), result.permuted((1, 0, 2))
    cell = _Cell(builder, layer, result.shape[1:])
    for time in range(source.shape[0]):
        cell.advance(source[time])
        builder.copy(cell.hidden, result[time])
    # This is what the CPU would compute on the board, so `exact_only` has no cause to move it.
    for part in builder.parts:
        assert isinstance(part, EthosuPart)
        part.inexact = DIFFERENCE


def _require_plain(builder: Builder, layer: Lstm) -> None:
    for feature, indices in _UNSUPPORTED.items():
        require(
            not any(map(builder.optional_input, indices)), f"the NPU runs no LSTM with {feature}"
        )
    require(builder.optional_input(_INPUT_WEIGHTS), "the NPU runs no LSTM with coupled gates")
    require(layer.fused is Fused.TANH, f"an LSTM's activation is tanh, not {layer.fused}")
    source, result, cell = builder.input(), builder.output, builder.input(_CELL)
    dtypes = [tensor.dtype for tensor in (source, builder.input(_HIDDEN), result, cell)]
    require(
        dtypes in (["int8"] * 3 + ["int16"], ["int16"] * 4),
        f"an LSTM is int8 or int16 with an int16 cell, not {', '.join(dtypes)}",
    )
    require(
        len(source.shape) == len(result.shape) == 3 and source.shape[:2] == result.shape[:2],
        f"an LSTM does not take {list(source.shape)} to {list(result.shape)}",
    )


class _Cell:
    """Updates the two state variables in place, a gate at a time so that little else is live."""

    def __init__(self, builder: Builder, layer: Lstm, shape: tuple[int, ...]) -> None:
        self._builder = builder
        states = [builder.input(index) for index in (_HIDDEN, _CELL)]
        for state in states:
            require(state.is_variable, f"an LSTM's state is a variable; {state.name!r} is not")
            fits = math.prod(state.shape) == math.prod(shape)
            require(fits, f"the state is {list(shape)}; {state.name!r} is {list(state.shape)}")
        self.hidden, self._cell = (Strided.of(state).viewed(shape) for state in states)
        self._gates = [self._gate(index) for index in range(4)]
        self._scale = quantization_of(self._cell.tensor).scale
        limit = int(min(layer.cell_clip / self._scale, 32767))
        self._clamp = (-limit, limit) if layer.cell_clip > 0 else None

    def _gate(self, index: int) -> _Gate:
        builder = self._builder
        sums = builder.temporary("gate", self.hidden.shape, "int16", _GATE_INPUT).tensor
        operands = (
            (
                builder.input(),
                builder.input(_INPUT_WEIGHTS + index),
                builder.input(_BIASES + index),
            ),
            (self.hidden.tensor, builder.input(_RECURRENT_WEIGHTS + index), None),
        )
        products = []
        for source, weights, bias in operands:
            shape = (sums.shape[-1], source.shape[-1])
            require(weights.shape == shape, f"{weights.name!r} is not {list(shape)}")
            tensors = filters.Operands(source, weights, bias, sums)
            rescale = stating.of_products(*tensors)
            products.append(filters.of(builder, tensors, rescale, dense.as_point_filter))
        return _Gate(
            products[0], products[1], Activation.TANH if index == 2 else Activation.SIGMOID
        )

    def advance(self, source: Strided) -> None:
        builder = self._builder
        admit, forget, propose, reveal = self._gates
        scaled = _product(_GATE_SCALE * _GATE_SCALE / self._scale, "int16")
        new = elementwise.compute(
            builder, "new", scaled, self._open(admit, source), self._open(propose, source)
        )
        keep = _product(_GATE_SCALE, "int16")
        kept = elementwise.compute(builder, "kept", keep, self._cell, self._open(forget, source))
        add = elementwise.plain(Kind.ADD, "int16").but(clamp=self._clamp)
        elementwise.apply(builder, add, kept, new, self._cell)
        revealed = self._open(reveal, source)
        gain = 12 + round(math.log2(self._scale))
        require(gain < 14, f"the cell's scale is at most 2, not {self._scale}")
        squashed = self._curve(Activation.TANH, Scale(3 << max(gain, 0), max(-gain, 0)), self._cell)
        hidden = quantization_of(self.hidden.tensor)
        output = _product(_GATE_SCALE * _GATE_SCALE / hidden.scale, self.hidden.dtype)
        output = output.but(ofm_zero_point=hidden.zero_point)
        elementwise.apply(builder, output, squashed, revealed, self.hidden)

    def _open(self, gate: _Gate, source: Strided) -> Strided:
        halves = [self._temporary("half") for _ in range(2)]
        dense.across_channels(self._builder, gate.from_input, source, halves[0])
        dense.across_channels(self._builder, gate.from_hidden, self.hidden, halves[1])
        add = elementwise.plain(Kind.ADD, "int16")
        total = elementwise.compute(self._builder, "total", add, halves[0], halves[1])
        return self._curve(gate.activation, Scale(3, 0), total)

    def _curve(self, activation: Activation, scale: Scale, source: Strided) -> Strided:
        result = self._temporary(activation)
        return activations.curve(self._builder, activation, scale, source, result)

    def _temporary(self, name: str) -> Strided:
        return self._builder.temporary(name, self.hidden.shape, "int16")


def _product(scale: float, dtype: str) -> Operation:
    return elementwise.plain(Kind.MUL, "int16", dtype).but(output_scale=quantize_scale(scale))
