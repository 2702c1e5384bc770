"""Layers that compute without weights: pools, elementwise operators, activations and softmax."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np
from tvm import te, tirx, topi

from cascader.builders import formulas
from cascader.builders.base import Base, Result, single
from cascader.builders.fixed_point import narrowed, rescaled, wide
from cascader.builders.windows import Margins, Pair, Slide, image_shape, window_of
from cascader.errors import InputError
from cascader.legalize.building.fixed_point import mean_scale, quantize_scale, value_range
from cascader.legalize.building.stating import addition_gain
from cascader.legalize.rules import activations, tables
from cascader.operators.layers import Quantization, Unary, UnaryFunction

_BYTES = ("int8", "uint8")
_FUNCTIONS = "abs leaky_relu logistic tanh hard_swish exp log sqrt rsqrt gelu gelu_tanh elu neg"
_USUAL_SCALES = {"logistic": (1 / 256, 0), "tanh": (1 / 128, 128)}  # zero points above the least


class Arithmetic(Base):
    def max_pool2d(
        self,
        x: Any,
        name: str,
        kernel: Pair | None = None,
        stride: Pair | None = None,
        padding: Margins = "valid",
        activation: str | None = None,
    ) -> Any:
        """The stride defaults to the kernel, and the kernel to the whole image."""
        slide = _pool(x, name, kernel, stride, padding, value_range(str(x.dtype))[0])
        largest = te.compute(
            slide.shape(),
            lambda *i: te.max(slide.tap(*i), axis=list(slide.taps)),
            name=f"{name}.largest" if activation else name,
        )
        if not activation:
            return self.quantized(largest, *self.quantization(x))
        return self._clamped(x, name, slide.shape(), activation, largest)

    def avg_pool2d(
        self,
        x: Any,
        name: str,
        kernel: Pair | None = None,
        stride: Pair | None = None,
        padding: Margins = "valid",
        activation: str | None = None,
    ) -> Any:
        """Like `max_pool2d`. Padding does not count, and halves round away from zero."""
        slide = _pool(x, name, kernel, stride, padding, 0)
        sums = te.compute(
            slide.shape(),
            lambda *i: te.sum(slide.tap(*i).astype("int32"), axis=list(slide.taps)),
            name=f"{name}.sums",
        )

        def mean(n: Any, y: Any, v: Any, c: Any) -> Any:
            total, count = sums(n, y, v, c), slide.inside(y, v)
            return te.div(total + tirx.Select(total > 0, count // 2, -(count // 2)), count)

        return self._clamped(x, name, slide.shape(), activation, mean)

    def mean(
        self,
        x: Any,
        name: str,
        axes: Sequence[int] = (1, 2),
        keep_dims: bool = False,
        **result: Unpack[Result],
    ) -> Any:
        out = self._output(str(x.dtype), result, x)
        centred = te.compute(x.shape, lambda *i: self._centred(x, x(*i)), name=f"{name}.centred")
        sums = topi.sum(centred, axis=list(axes), keepdims=keep_dims)
        count = math.prod(int(x.shape[axis]) for axis in axes)
        scale = mean_scale(quantize_scale(self.quantization(x)[0] / out.scale), count)
        return self._finish(name, sums.shape, out, lambda *i: rescaled(sums(*i), *scale))

    def add(self, a: Any, b: Any, name: str, **result: Unpack[Result]) -> Any:
        return self._sum(operator.add, a, b, name, result)

    def subtract(self, a: Any, b: Any, name: str, **result: Unpack[Result]) -> Any:
        return self._sum(operator.sub, a, b, name, result)

    def multiply(self, a: Any, b: Any, name: str, **result: Unpack[Result]) -> Any:
        out = self._output(str(a.dtype), result)
        scale = quantize_scale(self.quantization(a)[0] * self.quantization(b)[0] / out.scale)

        def steps(*i: Any) -> Any:
            first, second = (self._centred(x, _broadcast(x, i)) for x in (a, b))
            return rescaled(wide(first) * wide(second), *scale)

        return self._finish(name, _common_shape(a, b), out, steps)

    def quantize(
        self, x: Any, name: str, dtype: str | None = None, **result: Unpack[Result]
    ) -> Any:
        """To another scale or type, from integers or floats. With `activation`, a lone ReLU."""
        if "float" in str(x.dtype):
            out = self._output(dtype or "int8", result)

            def rounded(*i: Any) -> Any:
                steps = (x(*i) / out.scale).astype("float64")
                return wide(steps + tirx.copysign(te.const(0.5, "float64"), steps))

            return self._finish(name, x.shape, out, rounded)
        out = self._output(dtype or str(x.dtype), result, x if dtype is None else None)
        scale = quantize_scale(self.quantization(x)[0] / out.scale)
        return self._finish(
            name, x.shape, out, lambda *i: rescaled(self._centred(x, x(*i)), *scale)
        )

    def dequantize(self, x: Any, name: str) -> Any:
        scale = te.const(self.quantization(x)[0], "float64")
        return te.compute(
            x.shape,
            lambda *i: (self._centred(x, x(*i)).astype("float64") * scale).astype("float32"),
            name=name,
        )

    def activation(
        self, x: Any, name: str, function: str, alpha: float = 0.0, **result: Unpack[Result]
    ) -> Any:
        """A function of 8-bit values, through the constant `name.table`."""
        dtype = _bytes_only(x, function)
        if function not in (known := _FUNCTIONS.split()):
            raise InputError(f"an activation is one of {', '.join(known)}, not {function!r}")
        least, most = value_range(dtype)
        if function in _USUAL_SCALES and not result:
            scale, above = _USUAL_SCALES[function]
            result = {"scale": scale, "zero_point": least + above}
        out = self._output(dtype, result, x)
        before, after = (Quantization((s,), (z,)) for s, z in (self.quantization(x), out[1:3]))
        layer = Unary(UnaryFunction(function), alpha=single(alpha) if alpha > 0 else alpha)
        entries = np.clip(activations.entries_of(layer, dtype, before, after), *out.clamp)
        table = self._constant(f"{name}.table", [most - least + 1], dtype, entries.astype(dtype))
        found = te.compute(x.shape, lambda *i: table[x(*i).astype("int32") - least], name=name)
        return self.quantized(found, out.scale, out.zero_point)

    def softmax(self, x: Any, name: str, beta: float = 1.0) -> Any:
        """Over the last axis of 8-bit values, through the constant `name.exponentials`."""
        least = value_range(_bytes_only(x, "softmax"))[0]
        entries = tables.exponentials(single(beta) * self.quantization(x)[0]).astype(np.int32)
        table = self._constant(f"{name}.exponentials", entries.shape, "int32", entries)
        return self.quantized(formulas.softmax(x, table, name), 1 / 256, least)

    def _sum(self, combine: Callable[..., Any], a: Any, b: Any, name: str, result: Result) -> Any:
        """TFLite widens both operands, and brings them to twice the larger of their scales."""
        out, gain = self._output(str(a.dtype), result), addition_gain(str(a.dtype))
        common = 2 * max(self.quantization(a)[0], self.quantization(b)[0])

        def operand(x: Any, i: Sequence[Any]) -> Any:
            widened = self._centred(x, _broadcast(x, i)) << gain
            return rescaled(widened, *quantize_scale(self.quantization(x)[0] / common))

        shape, scale = _common_shape(a, b), quantize_scale(common / out.scale / 2**gain)
        sums = te.compute(
            shape, lambda *i: combine(operand(a, i), operand(b, i)), name=f"{name}.sums"
        )
        return self._finish(name, shape, out, lambda *i: rescaled(sums(*i), *scale))

    def _clamped(self, x: Any, name: str, shape: Any, activation: str | None, value: Any) -> Any:
        out = self._output(str(x.dtype), {"activation": activation}, x)
        found = te.compute(shape, lambda *i: narrowed(value(*i), out.clamp, out.dtype), name=name)
        return self.quantized(found, out.scale, out.zero_point)


def _pool(
    x: Any, name: str, kernel: Pair | None, stride: Pair | None, padding: Margins, fill: int
) -> Slide:
    kernel = image_shape(x)[1:3] if kernel is None else kernel
    return Slide.over(
        x, name, window_of(kernel, kernel if stride is None else stride), padding, fill
    )


def _bytes_only(x: Any, what: str) -> str:
    if str(x.dtype) not in _BYTES:
        raise InputError(f"the builder of {what} takes int8 or uint8, not {x.dtype}")
    return str(x.dtype)


def _common_shape(a: Any, b: Any) -> tuple[int, ...]:
    if str(a.dtype) != str(b.dtype):
        raise InputError(f"operands are of one type, not {a.dtype} and {b.dtype}")
    return np.broadcast_shapes(*([int(extent) for extent in x.shape] for x in (a, b)))


def _broadcast(x: Any, indices: Sequence[Any]) -> Any:
    own = indices[len(indices) - len(x.shape) :]
    return x(*(0 if int(extent) == 1 else i for i, extent in zip(own, x.shape, strict=True)))
