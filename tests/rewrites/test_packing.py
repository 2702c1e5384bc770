import pytest

from tests.support.on_npu import DTYPES, exact_parts
from tests.support.plans import verified_frontier
from tests.support.tflite_models import ModelBuilder


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("depth", "other", "packed"),
    [(1, "map", 16), (3, "map", 16), (3, "channels", 12), (4, "channels", 16), (2, "rows", 16)],
)
def test_a_narrow_sum_fills_the_lanes(depth, other, packed, dtype):
    model = ModelBuilder(dtype)
    x = model.input((1, 12, 32, depth))
    shape = {"map": x.shape, "channels": (depth,), "rows": (1, 12, 1, 1)}[other]
    y = model.constant_like(x, shape) if other == "channels" else model.input(shape)
    (part,) = exact_parts(model, model.binary("SUB", x, y))
    assert part.task.write.shape == (12, 32 * depth // packed, packed)


def test_a_number_for_each_pixel_is_not_packed():
    model = ModelBuilder()
    y = model.binary("MUL", model.input((1, 12, 32, 3)), model.input((1, 12, 32, 1)))
    assert [part.task.write.shape for part in exact_parts(model, y)] == [(12, 32, 3)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kernel", "outputs", "pixels"), [(1, 4, 2), (3, 1, 3), (5, 2, 3)])
def test_a_convolution_with_few_results_computes_several_pixels(kernel, outputs, pixels, dtype):
    model = ModelBuilder(dtype)
    (part,) = exact_parts(model, model.conv(model.input((1, 12, 24, 8)), outputs, kernel))
    assert part.task.write.shape == (12, 24 // pixels, outputs * pixels)


def test_a_cascade_passes_through_packed_pixels(tmp_path):
    model = ModelBuilder()
    wide = model.conv(model.input((1, 48, 48, 1)), 24)
    thin = model.conv(wide, 4, 1)
    y = model.conv(model.add(thin, model.conv(model.conv(thin, 16, 1), 4, 1)), 16, 3, 2)
    smallest, *_ = verified_frontier(model.save(tmp_path / "m.tflite", model.max_pool(y, 3, 3)))
    assert smallest.summary.sram_bytes < 48 * 48 * 4


def test_a_lean_graph_keeps_pixels_that_a_ring_needs_in_bricks(tmp_path):
    model = ModelBuilder()
    x = model.conv(model.input((1, 192, 32, 1)), 4)
    y = model.max_pool(model.add(x, model.depthwise(x)), 3, 3)
    fast, lean = (exact_parts(model, y, leanness=level)[0].task.write.shape for level in (0, 2))
    assert (fast, lean) == ((192, 16, 8), (192, 32, 4))
    smallest, *_ = verified_frontier(model.save(tmp_path / "m.tflite", y))
    assert smallest.summary.sram_bytes < 192 * 32 * 4
