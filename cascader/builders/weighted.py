"""Layers with weights. Layer `name` has the constants `name.weights`, `name.bias` and, unless it
is given one `weight_scale` for all channels, `name.weight_scales`. Layouts are TFLite's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np
from tvm import te, topi

from cascader.builders.base import Base, Output, Result, single
from cascader.builders.fixed_point import channel_scales, rescaled, rounded_shift, wide
from cascader.builders.windows import Margins, Pair, Slide, image_shape, padding_of, window_of
from cascader.errors import InputError
from cascader.legalize.building.fixed_point import quantize_scale
from cascader.operators.geometry import Window

_WEIGHT_SPREAD, _BIAS_SPREAD = 32, 256  # standard deviations of random values


class WeightedResult(Result, total=False):
    weight_scale: float
    weight_zero_point: int


class WeightedLayers(Base):
    def conv2d(
        self,
        x: Any,
        name: str,
        channels: int,
        kernel: Pair = 1,
        stride: Pair = 1,
        dilation: Pair = 1,
        padding: Margins = "same",
        groups: int = 1,
        **result: Unpack[WeightedResult],
    ) -> Any:
        window, depth = window_of(kernel, stride, dilation), image_shape(x)[3]
        if groups < 1 or depth % groups or channels % groups:
            raise InputError(f"{groups} groups do not divide {depth} and {channels} channels")
        slide = Slide.over(x, name, window, padding, self.quantization(x)[1])
        k = te.reduce_axis((0, depth // groups), "k")

        def factors(weights: Any, n: Any, y: Any, v: Any, c: Any) -> tuple[Any, Any]:
            first = c // (channels // groups) * (depth // groups) if groups > 1 else 0
            return slide.tap(n, y, v, first + k), weights(c, *slide.taps, k)

        layout = (channels, window.height, window.width, depth // groups)
        return self._layer(
            x, name, slide.shape(channels), layout, [*slide.taps, k], factors, result
        )

    def depthwise_conv2d(
        self,
        x: Any,
        name: str,
        kernel: Pair = 3,
        stride: Pair = 1,
        dilation: Pair = 1,
        padding: Margins = "same",
        multiplier: int = 1,
        **result: Unpack[WeightedResult],
    ) -> Any:
        window, channels = window_of(kernel, stride, dilation), image_shape(x)[3] * multiplier
        slide = Slide.over(x, name, window, padding, self.quantization(x)[1])

        def factors(weights: Any, n: Any, y: Any, v: Any, c: Any) -> tuple[Any, Any]:
            return slide.tap(n, y, v, c // multiplier), weights(0, *slide.taps, c)

        layout = (1, window.height, window.width, channels)
        return self._layer(x, name, slide.shape(channels), layout, slide.taps, factors, result)

    def transpose_conv2d(
        self,
        x: Any,
        name: str,
        channels: int,
        kernel: Pair = 2,
        stride: Pair = 2,
        padding: Margins = "same",
        **result: Unpack[WeightedResult],
    ) -> Any:
        """`padding` is what is cropped from the full result."""
        window, (_, height, width, depth) = window_of(kernel, stride), image_shape(x)
        rows, columns, fill = window.height, window.width, self.quantization(x)[1]
        crop = padding_of(padding, window, (height * window.stride_y, width * window.stride_x))
        strides = (1, window.stride_y, window.stride_x, 1)
        spread = topi.nn.dilate(x, strides, fill, name=f"{name}.spread")
        margins = [span - 1 - side for span, side in zip((rows, columns) * 2, crop, strict=True)]
        slide = Slide.over(spread, name, Window(rows, columns), margins, fill)
        (ky, kx), k = slide.taps, te.reduce_axis((0, depth), "k")

        def factors(weights: Any, n: Any, y: Any, v: Any, c: Any) -> tuple[Any, Any]:
            return slide.tap(n, y, v, k), weights[c, rows - 1 - ky, columns - 1 - kx, k]

        layout = (channels, rows, columns, depth)
        return self._layer(x, name, slide.shape(channels), layout, [ky, kx, k], factors, result)

    def dense(
        self,
        x: Any,
        name: str,
        features: int,
        keep_dims: bool = False,
        **result: Unpack[WeightedResult],
    ) -> Any:
        """Over all axes but the first, or with `keep_dims` over the last alone."""
        shape = [int(extent) for extent in x.shape]
        rows = len(shape) - 1 if keep_dims or len(shape) == 1 else 1
        depth = math.prod(shape[rows:])
        k = te.reduce_axis((0, depth), "k")
        inner = topi.utils.unravel_index(k.var, shape[rows:])

        def factors(weights: Any, *i: Any) -> tuple[Any, Any]:
            return x(*i[:-1], *inner), weights[i[-1], k]

        out_shape = (*shape[:rows], features)
        return self._layer(x, name, out_shape, (features, depth), [k], factors, result)

    def _layer(
        self,
        x: Any,
        name: str,
        shape: Sequence[int],
        layout: Sequence[int],
        axes: Sequence[Any],
        factors: Callable[..., tuple[Any, Any]],
        result: WeightedResult,
    ) -> Any:
        dtype, channels = str(x.dtype), shape[-1]
        weight_type = "uint8" if dtype == "uint8" else "int8"
        sum_type = "int64" if dtype == "int16" else "int32"
        weight_scale = result.pop("weight_scale", None)
        centre = result.pop("weight_zero_point", 128 if dtype == "uint8" else 0)
        out = self._output(dtype, result)
        values = self._random_values(layout, weight_type, centre, _WEIGHT_SPREAD)
        weights = self._constant(f"{name}.weights", layout, weight_type, values)
        values = self._random_values([channels], sum_type, 0, _BIAS_SPREAD)
        bias = self._constant(f"{name}.bias", [channels], sum_type, values)

        def total(*i: Any) -> Any:
            data, weight = factors(weights, *i)
            product = self._centred(x, data) * (weight.astype("int32") - centre)
            return te.sum(product.astype(sum_type), axis=list(axes))

        sums = te.compute(shape, total, name=f"{name}.sums")
        scale = self._scale(x, name, layout, channels, weight_scale, out)

        def steps(*i: Any) -> Any:
            biased, (multiplier, shift) = sums(*i) + bias[i[-1]], scale(i[-1])
            if dtype != "int16":
                return rescaled(biased, multiplier, shift)
            # Beside a 64-bit sum TFLite keeps 15 bits of the multiplier, and rounds once.
            short = te.min(rounded_shift(multiplier, 16), 0x7FFF)
            return rounded_shift(biased * short, wide(shift) - 16)

        return self._finish(name, shape, out, steps)

    def _scale(
        self,
        x: Any,
        name: str,
        layout: Sequence[int],
        channels: int,
        weight_scale: float | None,
        out: Output,
    ) -> Callable[[Any], tuple[Any, Any]]:
        """The multiplier and the shift of a channel."""
        before = self.quantization(x)[0]
        if weight_scale is not None:
            scale = quantize_scale(before * single(weight_scale) / out.scale)
            return lambda channel: scale
        # Until real ones are given, take scales that keep random results within range.
        spread = math.sqrt(math.prod(layout) / channels) * _WEIGHT_SPREAD
        typical = np.full(channels, out.scale / before / spread, np.float32)
        scales = self._constant(f"{name}.weight_scales", [channels], "float32", typical)
        first, last = te.const(before, "float64"), te.const(out.scale, "float64")
        reals = te.compute(
            (channels,), lambda c: scales[c].astype("float64") * first / last, name=f"{name}.scales"
        )
        multipliers, shifts = channel_scales(name, reals)
        return lambda channel: (multipliers[channel], shifts[channel])
