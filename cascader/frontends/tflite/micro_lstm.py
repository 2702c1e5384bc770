"""The integer sequence LSTM as TFLite Micro computes it, which is what a board would run.

LiteRT's kernel takes its sigmoid and tanh from another approximation, and the recurrence keeps the
difference. This reads the operator from the file and shares nothing with its lowering.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cascader.integers import Ints
from cascader.legalize.rewrites.folding import Array
from cascader.operators.npu import Activation, Rounding
from cascader.operators.rescaling import Scaler, curve

_WEIGHTS, _RECURRENT, _BIASES, _HIDDEN, _CELL = 1, 5, 12, 18, 19  # among the operator's inputs
_PLAIN = [*range(9), *range(12, 16), _HIDDEN, _CELL]  # no peepholes, projection or normalisation
_INPUT_GATE, _FORGET_GATE, _CELL_GATE, _OUTPUT_GATE = range(4)
_SUM_SCALE, _GATE_SCALE = 2.0**-12, 2.0**-15


def is_plain_lstm(model: Any, operator: Any, schema: Any) -> bool:
    options = operator.builtinOptions
    if not isinstance(options, schema.UnidirectionalSequenceLSTMOptionsT):
        return False
    given = {n: model.subgraphs[0].tensors[i] for n, i in enumerate(operator.inputs) if i >= 0}
    types = schema.TensorType
    return (
        [*given] == _PLAIN
        and options.fusedActivationFunction == schema.ActivationFunctionType.TANH
        and (given[0].type, given[_CELL].type) in {(types.INT8, types.INT16), (types.INT16,) * 2}
        and all(np.size(given[n].quantization.scale) == 1 for n in range(9))
    )


def _rescale(values: Ints, factor: float, *, narrow: bool = False) -> Ints:
    """By 31 bits of `factor` with two roundings, or if `narrow` by 15 bits with one."""
    fraction, exponent = math.frexp(factor)
    multiplier, shift = math.floor(fraction * 2**31 + 0.5), 31 - exponent
    if narrow:
        multiplier, shift = min((multiplier + (1 << 15)) >> 16, 0x7FFF), shift - 16
    return Scaler(multiplier, shift, Rounding.NATURAL if narrow else Rounding.DOUBLE)(
        values, 1 << 62
    )


def _saturated(values: Ints) -> Ints:
    return values.clip(-32768, 32767)


class MicroLstm:
    """Tensors are known by their indices in the file."""

    def __init__(self, model: Any, operator: Any) -> None:
        self._options = operator.builtinOptions
        self._operands = [int(index) for index in operator.inputs]
        self._tensors = model.subgraphs[0].tensors
        self._output = int(operator.outputs[0])

    def run(self, values: Mapping[int, Array], state: Mapping[int, Array]) -> dict[int, Array]:
        """The output and the two variables. `state` is empty before the first inference."""
        source = values[self._operands[0]]
        steps = source if self._options.timeMajor else source.swapaxes(0, 1)
        shape = (steps.shape[1], len(values[self._operands[_WEIGHTS]]))
        at_rest = self._zero_point(_HIDDEN) if source.dtype == np.int8 else 0
        hidden = state.get(self._operands[_HIDDEN], np.full(shape, at_rest, source.dtype))
        cell = state.get(self._operands[_CELL], np.zeros(shape, np.int16))
        outputs, limits = [], np.iinfo(source.dtype)
        for step in steps:
            sums = [self._sum(gate, values, step, hidden) for gate in range(4)]
            cell = self._next_cell(cell, sums)
            hidden = self._next_hidden(cell, sums).clip(limits.min, limits.max)
            hidden = hidden.astype(source.dtype)
            outputs.append(hidden)
        return {
            self._output: np.stack(outputs, axis=0 if self._options.timeMajor else 1),
            self._operands[_HIDDEN]: hidden,
            self._operands[_CELL]: cell.astype(np.int16),
        }

    def _scale(self, operand: int) -> float:
        return float(self._tensors[self._operands[operand]].quantization.scale[0])

    def _zero_point(self, operand: int) -> int:
        return int(self._tensors[self._operands[operand]].quantization.zeroPoint[0])

    def _sum(self, gate: int, values: Mapping[int, Array], step: Array, hidden: Array) -> Ints:
        """What a gate's curve is given, in the curve's steps."""

        def dense(vectors: Array, operand: int, weights: int, bias: Array | int) -> Ints:
            centred = vectors.astype(np.int64) - self._zero_point(operand)
            sums = centred @ values[self._operands[weights]].T.astype(np.int64) + bias
            product = self._scale(operand) * self._scale(weights)
            return _saturated(_rescale(sums, product / _SUM_SCALE, narrow=vectors.itemsize > 1))

        direct = dense(step, 0, _WEIGHTS + gate, values[self._operands[_BIASES + gate]])
        return 3 * _saturated(direct + dense(hidden, _HIDDEN, _RECURRENT + gate, 0))

    def _next_cell(self, cell: Array, sums: list[Ints]) -> Ints:
        scale = self._scale(_CELL)
        kept = _rescale(cell * curve(Activation.SIGMOID, sums[_FORGET_GATE]), _GATE_SCALE)
        new = curve(Activation.SIGMOID, sums[_INPUT_GATE]) * curve(
            Activation.TANH, sums[_CELL_GATE]
        )
        total = _saturated(_saturated(kept) + _saturated(_rescale(new, _GATE_SCALE**2 / scale)))
        limit = int(min(self._options.cellClip / scale, 32767))
        return total.clip(-limit, limit) if self._options.cellClip > 0 else total

    def _next_hidden(self, cell: Ints, sums: list[Ints]) -> Ints:
        gain = round(math.log2(self._scale(_CELL) / _SUM_SCALE))
        scaled = Scaler(3 << max(gain, 0), max(-gain, 0), Rounding.NATURAL)(cell, 1 << 15)
        product = curve(Activation.TANH, scaled) * curve(Activation.SIGMOID, sums[_OUTPUT_GATE])
        return _rescale(product, _GATE_SCALE**2 / self._scale(_HIDDEN)) + self._zero_point(_HIDDEN)
