"""Operators at drawn scales, and how far we and our reference are from TFLite Micro on them."""

from typing import NamedTuple

import numpy as np

from cascader.checker.evaluation import evaluate
from cascader.frontends.tflite.litert import LiteRt
from tests.support.in_micro import micro
from tests.support.tflite_checks import graph_of
from tests.support.tflite_models import ModelBuilder

IMAGE = (1, 16, 16, 16)


def _scale(model):
    """A power of two one time in four. The type's range then spans from 1/2 to 64."""
    exponent = model.random.uniform(-1, 6) - (8 if model.dtype == "int8" else 16)
    return float(2.0 ** (round(exponent) if model.random.random() < 0.25 else exponent))


def _drawn(model, add, shape=IMAGE, scale=None):
    zero_point = int(model.random.integers(-128, 128)) * (model.dtype == "int8")
    return add(shape, scale=scale or _scale(model), zero_point=zero_point)


def _source(model, shape=IMAGE):
    return _drawn(model, model.input, shape)


def _near(model, x, shape=IMAGE, growth=1.0):
    return _drawn(model, model.tensor, shape, x.scale * growth * model.random.uniform(0.5, 2))


def _fixed(code, shape=IMAGE, **options):
    return lambda model: model.unary(code, _source(model, shape), **options)


def _rescaling(code, **options):
    return lambda model: model.op(code, [x := _source(model)], _near(model, x), **options)


def _root(model):
    x = model.input(IMAGE, scale=_scale(model), zero_point=-128 * (model.dtype == "int8"))
    positive = model.binary("MAXIMUM", x, model.constant([x.zero_point + 1], *x[2:]))
    return model.op("RSQRT", [positive], _drawn(model, model.tensor))


def _binary(code, **options):
    def case(model):
        a = _source(model)
        b = _drawn(model, model.input, scale=a.scale * model.random.uniform(0.25, 4))
        spread = b.scale * np.iinfo(model.dtype).max * (code in ("MUL", "SQUARED_DIFFERENCE"))
        return model.op(code, [a, b], _near(model, a, growth=spread or 2), **options)

    return case


def _prelu(model):
    x = _source(model)
    slopes = model.constant(model.values((1, 1, 16), "int8"), "int8", model.random.uniform(0, 0.01))
    return model.op("PRELU", [x, slopes], _near(model, x))


def _reduced(code, axes, growth=1.0):
    def case(model):
        x, shape = _source(model), [1 if axis in axes else n for axis, n in enumerate(IMAGE)]
        result = _near(model, x, shape, growth)
        return model.op(code, [x, model.constant(axes)], result, keep_dims=True)

    return case


def _product(model):
    a, b = _source(model, (2, 16, 16)), _source(model, (2, 16, 16))
    growth = 4 * b.scale * np.iinfo(model.dtype).max
    return model.op("BATCH_MATMUL", [a, b], _near(model, a, a.shape, growth), adj_x=False)


def _layer(method, *arguments, shape=IMAGE):
    return lambda model: getattr(model, method)(_source(model, shape), *arguments)


SCALED = {
    **{code: _fixed(code) for code in ("LOGISTIC", "TANH", "RELU6")},
    "SOFTMAX": _fixed("SOFTMAX", (256, 10), beta=1.0),
    "SOFTMAX of two": _fixed("SOFTMAX", (1024, 2), beta=0.7),
    **{code: _rescaling(code) for code in ("ABS", "ELU", "HARD_SWISH", "QUANTIZE", "RELU")},
    "LEAKY_RELU": _rescaling("LEAKY_RELU", alpha=0.2),
    "LEAKY_RELU at one scale": _fixed("LEAKY_RELU", alpha=0.1),
    "RSQRT": _root,
    "PRELU": _prelu,
    **{code: _binary(code, pot_scale_int16=False) for code in ("ADD", "SUB")},
    **{code: _binary(code) for code in ("MUL", "SQUARED_DIFFERENCE")},
    "MEAN": _reduced("MEAN", [1, 2], 0.2),
    "MEAN of channels": _reduced("MEAN", [3]),
    "SUM": _reduced("SUM", [1], 4),
    "BATCH_MATMUL": _product,
    "CONV_2D": _layer("conv", 8),
    "DEPTHWISE_CONV_2D": _layer("depthwise"),
    "TRANSPOSE_CONV": _layer("transpose_conv", 4, shape=(1, 8, 8, 8)),
    "FULLY_CONNECTED": _layer("dense", 32, shape=(32, 32)),
    "AVERAGE_POOL_2D": _layer("average_pool", 3, 1, "same"),
    "MAX_POOL_2D": _layer("max_pool"),
    "RESIZE_BILINEAR": _layer("resize", 16, True, shape=(1, 8, 8, 8)),
}


class Differences(NamedTuple):
    """How many elements differ from TFLite Micro's."""

    ours: int
    reference: int


def differences(name, dtype, seed, **options):
    """None if TFLite Micro has no such kernel, or the layer is left to it."""
    model = ModelBuilder(dtype, seed)
    data = model.build(output := SCALED[name](model))
    graph = graph_of(model, output, exact_only=True, **options)
    if any(part.target == "cpu" for part in graph.part_order) or not micro().runs(data):
        return None
    runtime = micro().Micro(data)
    inputs = runtime.noise(model.random)
    (wanted,) = runtime.infer(inputs)
    given = dict(zip(graph.input_tensors, inputs, strict=True))
    ours = evaluate(graph, given)[graph.output_tensors[0]]
    reference = LiteRt(data).run({t.source: values for t, values in given.items()})[output.index]
    return Differences(*(int(np.sum(each.ravel() != wanted.ravel())) for each in (ours, reference)))
