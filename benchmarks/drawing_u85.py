"""Models written to draw from Vela what only the U85 has."""

from functools import partial
from itertools import chain, product

import numpy as np

from benchmarks.drawing import LAYERS, LEGACY, MAP, Drawing, drawings
from tests.support import u85_cases
from tests.support.on_npu import DTYPES
from tests.support.tosa_cases import on

# Each wastes least in another micro-block, on one size or another.
SHAPES = ((1, 1, 1, 16), (1, 1, 2, 8), (1, 1, 2, 16), (1, 1, 4, 8), (1, 2, 2, 8), (1, 4, 4, 16))
SHAPES += ((1, 1, 3, 16), (1, 1, 4, 64), (1, 2, 2, 64))
WORK = {
    **{name: LAYERS[name] for name in ("depthwise", "max pool", "average", "add")},
    "conv": lambda model, x: model.conv(x, x.shape[3]),
    "copy": lambda model, x: model.quantize(x, scale=0.07),
    "sum": lambda model, x: model.reduce("SUM", _centred(model, x), [3]),
    "softmax": lambda model, x: model.softmax(x),
    "bilinear": lambda model, x: model.resize(
        model.input((1, 1, 1, x.shape[3])), x.shape[1:3], bilinear=True
    ),
    "product": lambda model, x: u85_cases.product(
        model, x, model.input((1, x.shape[3], x.shape[3]))
    ),
}
WIDE_WORK = {
    "add": lambda model, x: model.add(x, x),
    "copy": lambda model, x: u85_cases.reversed_along(model, x, 3),
    "sum": lambda model, x: model.reduce("SUM", x, [3]),
}


def _centred(model, x):
    """Vela uses the NPU's own sum only on an input whose zero point is 0."""
    model.graph.tensors[x.index].quantization.zeroPoint = [0]
    return x


def _on(shape, layer, model):
    return layer(model, model.input(shape))


def _deep_conv(shape, model):
    """Depth first, which in 16 bits may take the deeper micro-block."""
    return model.conv(model.input((*shape[:3], 64)), shape[3], 1)


def _micro_blocks():
    for shape in SHAPES:
        for (name, layer), dtype in product(WORK.items(), ("int8", "int16")):
            yield Drawing(f"{name} of {shape}", dtype, partial(_on, shape, layer))
        for name, layer in WIDE_WORK.items():
            yield Drawing(f"{name} of {shape}", "int32", partial(_on, shape, layer))
        yield Drawing(f"deep conv to {shape}", "int16", partial(_deep_conv, shape))


def _with_weights(values, sparse, kernel, depth, pixels, model):
    """Vela takes the fast format for few values and few pixels, and the sparse one if it can."""
    result = model.conv(model.input((1, pixels, pixels, depth)), 64, kernel)
    weights = model.graph.tensors[model.graph.operators[-1].inputs[1]]
    chosen = model.random.choice(values, weights.shape).astype(np.int8).reshape(-1, 4)
    chosen[:, : 2 * sparse] = 0
    model.model.buffers[weights.buffer].data = chosen.reshape(-1).view(np.uint8)
    return result


def _weight_formats():
    values = {"few": (-9, 0, 4, 7), "many": range(-127, 128)}
    for name, sparse, (kernel, depth), pixels, dtype in product(
        values, (False, True), ((1, 256), (3, 16)), (1, 16), ("int8", "int16")
    ):
        build = partial(_with_weights, values[name], sparse, kernel, depth, pixels)
        title = f"{name}{' sparse' * sparse} weights, kernel {kernel}, {pixels} pixels a side"
        yield Drawing(title, dtype, build)


def _chained(head, links, looks_up, model):
    x = head(model, model.input(MAP))
    for number in range(links):
        x = model.unary("TANH", x) if looks_up else x
        operand = model.constant_like(x, (1,)) if number else model.input(x.shape)
        x = model.binary("MUL" if number % 2 else "ADD", x, operand)
    return x


def _chains():
    heads = {**LAYERS, **{name: WORK[name] for name in ("copy", "product")}}
    for name, head in heads.items():
        yield Drawing(f"chain after {name}", "int8", partial(_chained, head, 1, False))
    for links, looks_up in product((1, 2, 3), (False, True)):
        build = partial(_chained, LAYERS["conv"], links, looks_up)
        yield Drawing(f"chain of {links} links{', looked up' * looks_up}", "int8", build)


def _off_the_beat(layer, model):
    x = layer(model, model.slice(model.conv(model.input((1, 46, 16, 1)), 32), np.s_[:, 1:]))
    return model.conv(model.depthwise(x), 1, 1)


def _sums_in_rings():
    """A pool that leaves its division to the scale is a kind of its own, and copies too."""
    layers = {"copy": WORK["copy"], "large average": lambda model, x: model.average_pool(x, 9, 1)}
    for (name, layer), dtype, kib in product(layers.items(), ("int8", "int16"), (12, 20, 28, 36)):
        flags = (f"--arena-cache-size={kib * 1024 * np.dtype(dtype).itemsize}",)
        yield Drawing(f"{name} in rings of {kib} KiB", dtype, partial(_off_the_beat, layer), flags)


def _by_a_map(model, x):
    """Weights that are an input make Vela multiply by them where they lie, in NHWC."""
    return model.rescale(model.sums(x, model.input((4, 1, 1, x.shape[3]), "int8")))


def _product_then(then, model, x):
    return then(model, model.matmul(x, model.input((1, 12, 7))))


def _exclusive_or(model, x):
    return model.elementwise("BITWISE_XOR", x, model.input(x.shape))


def _bilinear_sums(model, x):
    """Twice the size, into int32."""
    grid = (model.constant(each, "shape") for each in ((2, 1, 2, 1), (0, 0), (0, 0)))
    shape = (1, 2 * x.shape[1] - 1, 2 * x.shape[2] - 1, x.shape[3])
    if x.type == "int8":
        return model.op("RESIZE", [x, *grid], np.zeros(shape, int), "int32", (2,))
    sums = model.op("RESIZE", [x, *grid], np.zeros(shape, int), "int48", (2,))
    return model.rescale(sums, 1 / 4, "int32", 0)


def _tosa():
    matrix = (1, 5, 12)
    cases = {
        "convolution by a map": _by_a_map,
        "bilinear sums": _bilinear_sums,
        "bilinear, shrinking": lambda m, x: m.resize(x, (3, 2), bilinear=True),
        "matmul, then a sum": on(
            matrix, partial(_product_then, lambda m, y: m.add(m.rescale(y), m.input(y.shape)))
        ),
    }
    for (name, case), dtype in product(cases.items(), ("int8", "int16")):
        yield Drawing(f"TOSA {name}", dtype, case, is_tosa=True)
    alone = on(matrix, partial(_product_then, lambda m, y: y))
    yield Drawing("TOSA matmul alone", "int8", alone, is_tosa=True)
    for source, result in (("int8", "int16"), ("int16", "int8"), ("int16", "int32")):
        case = on(matrix, partial(_product_then, lambda m, y, to=result: m.rescale(y, 0.01, to)))
        yield Drawing(f"TOSA matmul to {result}", source, case, is_tosa=True)
    yield Drawing("TOSA exclusive or", "int32", _exclusive_or, is_tosa=True)


def _sums_of_48_bits():
    for shape in ((1, 1, 1, 24), (1, 1, 16, 1), (1, 16, 1, 8), (1, 8, 8, 32)):
        for result in ("int8", "int16", "int32"):
            case = on(shape, lambda m, x, to=result: m.rescale(x, 2**-20, to))
            yield Drawing(f"TOSA 48 bits of {shape} to {result}", "int48", case, is_tosa=True)
    cases = {
        "matmul": on((1, 5, 12), partial(_product_then, lambda m, y: y)),
        "conv": lambda m, x: m.sums(x, m.weights((8, 3, 3, x.shape[3]))),
        "depthwise": lambda m, x: m.sums(x, m.weights((3, 3, x.shape[3], 1)), depthwise=True),
        "resize": lambda m, x: m.resize(x, np.multiply(x.shape[1:3], 2), True, as_sums=True),
    }
    for name, case in cases.items():
        yield Drawing(f"TOSA 48 bits of a {name}", "int16", case, is_tosa=True)


def u85_drawings(is_first_size):
    """The sizes share all evidence but that of their micro-blocks, so one is asked for the rest."""
    yield from chain(_micro_blocks(), _sums_of_48_bits())
    if is_first_size:
        yield from (each for each in drawings() if each.flags != LEGACY)
        yield from (Drawing(*each) for each in u85_cases.every_case(DTYPES))
        yield from chain(_weight_formats(), _chains(), _sums_in_rings(), _tosa())
