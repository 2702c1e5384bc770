import pytest

import cascader
from cascader.legalize.building.builder import Declined
from cascader.legalize.rules import row_pools
from tests.support.on_npu import exact_on, exact_parts
from tests.support.plans import DEVICE, verified
from tests.support.tflite_models import ModelBuilder


def flattened(model, x, **options):
    return model.dense(model.reshape(x, (1, -1)), 5, **options)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, "same"), ((10, 4), 2, "same"), (5, 1, "valid")]
)
def test_a_dense_layer_in_bands_is_exact(kernel, stride, padding, dtype):
    model = ModelBuilder(dtype)
    x = model.conv(model.input((1, 29, 12, 1)), 12, kernel, stride, padding)
    parts = exact_parts(model, flattened(model, x, activation="relu"), leanness=3)
    assert sum(part.op == "dense" for part in parts) >= 7


def test_the_flattened_map_never_exists(tmp_path):
    model = ModelBuilder()
    y = flattened(model, model.conv(model.input((1, 32, 16, 1)), 16))
    path = model.save(tmp_path / "model.tflite", y)
    plan = verified(path, cascader.plan(path, DEVICE, optimise="size"))
    assert plan.summary.sram_bytes < 32 * 16 * 16 / 4


def test_a_scale_for_each_channel_keeps_the_layer_whole():
    model = ModelBuilder()
    y = flattened(model, model.conv(model.input((1, 32, 16, 1)), 16), per_channel=True)
    assert len(exact_parts(model, y, leanness=3)) == 2


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("kind", ["max", "average", "mean"])
@pytest.mark.parametrize("size", [(25, 5), (14, 12)])
def test_a_global_pool_takes_rows_first_exactly(size, kind, dtype):
    model = ModelBuilder(dtype)
    x = model.input((1, *size, 200))
    pools = {"max": model.max_pool, "average": model.average_pool}
    y = pools[kind](x, size, 1) if kind in pools else model.reduce("MEAN", x, (1, 2))
    assert all(p.task.operation.window.height < size[0] for p in exact_parts(model, y, leanness=2))


@pytest.mark.parametrize("width", [3, 5, 8, 9])
def test_the_rows_of_a_narrow_pool_stay_on_the_u85(width):
    model = ModelBuilder()
    y = model.average_pool(model.input((1, 36, width, 16)), (36, width), 1)
    assert len(exact_parts(model, y, leanness=2, device="ethos-u85-256")) >= 2


def test_a_layer_whose_lean_form_is_declined_keeps_its_fast_one(monkeypatch):
    def declined(*_):
        raise Declined("no such step")

    monkeypatch.setattr(row_pools, "_finish_wide", declined)
    model = ModelBuilder("int16")
    y = model.average_pool(model.input((1, 25, 5, 16)), (25, 5), 1)
    assert len(exact_parts(model, y, leanness=2)) == 1


def test_row_sums_reach_the_ends_of_their_type():
    model = ModelBuilder()
    y = model.average_pool(model.input((1, 12, 256, 2)), (12, 256), 1)
    assert len(exact_on(model, y, [[-128, 127]] * (12 * 256))) == 2
