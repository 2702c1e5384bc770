"""Models written to draw combinations of settings from Vela. `benchmarks.proven` compiles them.

To admit one more combination, add a model here that makes Vela emit it.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from tests.support.on_npu import DTYPES
from tests.support.operator_cases import CASES
from tests.support.tosa_cases import every_case, on

MAP = (1, 12, 10, 32)
LEGACY = ("--debug-force-legacy-core",)


class Drawing(NamedTuple):
    name: str
    dtype: str
    build: Callable  # takes a ModelBuilder, and returns the output or a list of them
    flags: tuple[str, ...] = ()
    is_tosa: bool = False  # `build` is then a case as in `tosa_cases`


def _method(name, *arguments, **options):
    return lambda model, x: getattr(model, name)(x, *arguments, **options)


def _with_constant(code, first=False, shape=None):
    def layer(model, x):
        constant = model.constant_like(x, x.shape if shape is None else shape)
        return model.binary(code, *((constant, x) if first else (x, constant)))

    return layer


def _doubled(**options):
    return lambda model, x: model.resize(x, (2 * x.shape[1], 2 * x.shape[2]), **options)


# One layer for each way in which the NPU fetches and stores a feature map.
LAYERS = {
    "conv": _method("conv", 32),
    "valid conv": _method("conv", 32, padding="valid"),
    "depthwise": _method("depthwise"),
    "valid depthwise": _method("depthwise", padding="valid"),
    "max pool": _method("max_pool", 3, 1, "same"),
    "valid max pool": _method("max_pool", 3, 1),
    "average": _method("average_pool", 3, 1, "same"),
    "valid average": _method("average_pool", 3, 1),
    "add": _with_constant("ADD"),
    "subtract from": _with_constant("SUB", first=True),
    "multiply": _with_constant("MUL"),
    "minimum": _with_constant("MINIMUM"),
    "maximum": _with_constant("MAXIMUM"),
    "squared difference": _with_constant("SQUARED_DIFFERENCE", shape=(1,)),
    "nearest": _doubled(),
    "bilinear": _doubled(bilinear=True),
    "transposed conv": _method("transpose_conv", 32),
    "sum": lambda model, x: model.reduce("SUM", x, [3]),
    "mean": lambda model, x: model.reduce("MEAN", x, [2]),
    "softmax": _method("softmax"),
}


def _alone(layer, model, shape=MAP):
    return layer(model, model.input(shape))


def _between(layer, model, stride=1):
    """Only the inner tensors are large, so Vela keeps them in bricks, and in rings if it must."""
    x = layer(model, model.conv(model.input((1, 46, 16, 1)), 32))
    return model.conv(model.depthwise(x, 3, stride), 1, 1)


def _budget(kib, dtype):
    """Room for that many thousand elements."""
    return (f"--arena-cache-size={kib * 1024 * np.dtype(dtype).itemsize}",)


def _layouts():
    for (name, layer), dtype in product(LAYERS.items(), ("int8", "int16")):
        yield Drawing(f"{name} alone", dtype, partial(_alone, layer))
        yield Drawing(f"{name} in bricks", dtype, partial(_between, layer))
        for stride, kib in product((1, 2), (12, 20, 36)):
            build, flags = partial(_between, layer, stride=stride), _budget(kib, dtype)
            yield Drawing(f"{name} in rings of {kib} KiB, stride {stride}", dtype, build, flags)


def _off_the_beat(layer, model):
    """Vela makes a ring a multiple of its reader's stripe. A row less shifts the stripes on it."""
    return _between(lambda model, x: layer(model, model.slice(x, np.s_[:, 1:])), model)


def _shifted_rings():
    layers = {"first": _with_constant("ADD", shape=(32,)), "second": LAYERS["subtract from"]}
    for (name, layer), dtype in product(layers.items(), ("int8", "int16")):
        build = partial(_off_the_beat, layer)
        yield Drawing(f"{name} operand off a ring's beat", dtype, build, _budget(20, dtype))


def _windows():
    methods = {"conv": (8,), "depthwise": (), "max_pool": (), "average_pool": ()}
    for (method, channels), taps, stride, dilation, padding in product(
        methods.items(), (3, 9), (1, 2), (1, 2), ("same", "valid")
    ):
        if dilation == 1 or "pool" not in method:
            extra = {"dilation": dilation} if dilation > 1 else {}
            layer = _method(method, *channels, taps, stride, padding, **extra)
            name = f"{method} of {taps}, stride {stride}, dilation {dilation}, {padding}"
            yield Drawing(name, "int8", partial(_alone, layer, shape=(1, 21, 21, 8)))
    for taps, stride, padding in product((1, 2, 9, (1, 2)), (2, (1, 2)), ("same", "valid")):
        layer = _method("transpose_conv", 8, taps, stride, padding)
        shape = MAP if stride == 2 else (1, 1, 20, 8)
        name = f"transposed conv of {taps}, stride {stride}, {padding}"
        yield Drawing(name, "int8", partial(_alone, layer, shape=shape))
    layer = _method("resize", (23, 19), bilinear=True, align_corners=True)
    yield Drawing("bilinear between corners", "int8", partial(_alone, layer))


def _broadcasts():
    for *shape, first in product(*((1, extent) for extent in MAP[1:]), (False, True)):
        layer = _with_constant("SUB", first, (1, *shape))
        yield Drawing(f"difference with {shape}{' first' * first}", "int8", partial(_alone, layer))


def _reshaped_between(model):
    x = model.reshape(model.conv(model.input((1, 64, 64, 8)), 32), (1, 128, 32, 32))
    return model.conv(x, 8)


def _broadcast_between(model):
    """The gate is large, so that its first blocks are written long before its last."""
    x = model.input((1, 32, 64, 256))
    return model.binary("MUL", x, model.conv(model.input((1, 1, 64, 8)), 256, 1))


def _neighbours():
    """Kernels that read the result before them, with every chance to start early."""
    pairs = {
        "as written": lambda model: model.conv(model.conv(model.input((1, 64, 64, 8)), 32), 8),
        "reshaped": _reshaped_between,
        "broadcast": _broadcast_between,
    }
    for (name, build), flags in product(pairs.items(), ((), LEGACY)):
        yield Drawing(f"neighbours, {name}{', legacy core' * bool(flags)}", "int8", build, flags)


def _converting(code, dtype):
    """TFLite has no such operator, but Vela takes it, and gives the NPU its types as they are."""

    def layer(model, x):
        if code == "SUM":
            result = model.tensor((*x.shape[:3], 1), dtype, 0.05, 0)
            return model.op(code, [x, model.constant([3])], result, keep_dims=True)
        if code == "QUANTIZE":
            return model.quantize(x, dtype, 0.07)
        result = LAYERS.get(code, _with_constant(code))(model, x)
        other = model.tensor(result.shape, dtype, result.scale, 0)
        model.graph.operators[-1].outputs = [other.index]
        return other

    return layer


def _then(layer, code):
    return lambda model, x: model.unary(code, layer(model, x))


def _types():
    codes = ("conv", "depthwise", "ADD", "SUB", "MUL", "SUM", "QUANTIZE")
    for code, source, result in product(codes, DTYPES, (*DTYPES, "int32")):
        layer = _converting(code, result)
        yield Drawing(f"{code} to {result}", source, partial(_alone, layer))
        if result != "int32" and result != source:
            yield Drawing(
                f"{code} to {result}, then tanh", source, partial(_alone, _then(layer, "TANH"))
            )


def _centred_sum(dtype, model, then=None):
    """Vela uses the NPU's own sum only on an input whose zero point is 0."""
    x = model.conv(model.input((1, 12, 10, 1)), 32) if then else model.input(MAP)
    model.graph.tensors[x.index].quantization.zeroPoint = [0]
    result = _converting("SUM", dtype)(model, x)
    return then(model, result) if then else result


def _wide_dense(model):
    x = model.input((4, 32))
    result = model.tensor((4, 8), "int32", 0.001, 0)
    return model.op("FULLY_CONNECTED", [x, *model.filter(x, (8, 32))], result, keep_num_dims=False)


def _sums():
    for source, result in product(DTYPES, (*DTYPES, "int32")):
        yield Drawing(f"centred sum to {result}", source, partial(_centred_sum, result))
    for dtype in DTYPES:
        in_bricks = partial(_centred_sum, dtype, then=LAYERS["conv"])
        yield Drawing("centred sum in bricks", dtype, in_bricks)
        yield Drawing("dense to int32", dtype, _wide_dense)


def _bare(code, dtype, model):
    """An operator on integers of 32 bits, as they are."""
    a, b = (model.input(MAP, scale=1.0) for _ in range(2))
    options = {"fused_activation_function": 0} if code in ("ADD", "SUB", "MUL") else {}
    return model.op(code, [a, b], model.tensor(MAP, dtype, 1.0, 0), **options)


def _unequal(code, ratio, model):
    a = model.input(MAP)
    return model.binary(code, a, model.input(MAP, scale=a.scale * ratio))


def _wide_softmax(model):
    result = model.tensor((20, 9), "int16", 1 / 65536, -32768)
    return model.op("SOFTMAX", [model.input((20, 9))], result, beta=1.0)


def _arithmetic():
    codes = ("ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM")
    for code, result in product(codes, (*DTYPES, "int32")):
        yield Drawing(f"bare {code} to {result}", "int32", partial(_bare, code, result))
    for code, dtype, ratio in product(("ADD", "SUB"), DTYPES, (0.7, 1, 1.3)):
        yield Drawing(f"{code} at a ratio of {ratio}", dtype, partial(_unequal, code, ratio))
    yield Drawing("softmax to int16", "int8", _wide_softmax)


def _tables():
    for (name, layer), dtype in product(LAYERS.items(), DTYPES):
        yield Drawing(f"{name}, then tanh", dtype, partial(_alone, _then(layer, "TANH")))


def _operators():
    for (name, case), dtype in product(CASES.items(), DTYPES):
        # There Vela reads past the width of its only tile, which is a fault and no evidence.
        if name != "CONV_2D, dilation 256":
            yield Drawing(name, dtype, case)


def _wide_ring(shape, model, x):
    wide = model.cast(model.conv(x, 32), "int32")
    wide = model.slice(wide, (0, 1, 0, 0), (1, 45, 16, 32))
    wide = model.elementwise("SUB", model.constant(np.ones(shape), "int32"), wide)
    return model.conv(model.depthwise(model.rescale(model.elementwise("CLZ", wide))), 1, 1)


def _tosa():
    for name, shape in {"first": (1, 1, 1, 32), "second": (1, 45, 16, 32)}.items():
        case, flags = on((1, 46, 16, 1), partial(_wide_ring, shape)), _budget(50, "int8")
        yield Drawing(f"TOSA {name} operand of 32 bits in a ring", "int8", case, flags, True)
    for name, case, dtype in every_case(with_u85=True):
        yield Drawing(f"TOSA {name}", dtype, case, is_tosa=True)


def drawings():
    groups = (_windows, _broadcasts, _layouts, _shifted_rings, _types, _sums, _arithmetic)
    for group in (*groups, _neighbours, _tables, _operators, _tosa):
        yield from group()
    # The older core lowers these in its own way. It is slow, so it is not asked for the rest.
    differing = (each for each in _operators() if each.name.startswith(("RESIZE", "MEAN", "AVER")))
    for drawing in chain(_types(), _arithmetic(), _tables(), differing):
        yield drawing._replace(name=f"{drawing.name}, legacy core", flags=LEGACY)
