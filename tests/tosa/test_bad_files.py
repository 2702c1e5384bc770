"""What cannot be read or cannot run gets a message that says why."""

import random

import pytest

from cascader.device.config import as_device
from cascader.errors import InputError
from cascader.frontends.loader import load_graph
from cascader.options import ReadOptions
from tests.support.tosa_cases import CASES, ONLY_U85, built, on
from tests.support.tosa_mutations import damaged_model


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        load_graph(path, as_device("ethos-u55-128"), ReadOptions(**options))
    return str(caught.value)


def _float(model):
    model.tensors[0] = model.tensors[0]._replace(type="float32")


def _misshapen(model):
    model.stated_shapes[model.tensors[-1].name] = (1, 6, 7, 19)


def _open(model):
    model.stated_shapes["input_0"] = (-1, 6, 7, 20)


def _short(model):
    model.stated_shapes["const_1"] = (18, 3, 3, 21)


def _circular(model):
    model.operators[-1][2][0] = model.operators[-1][3][0]


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (_float, "is a float model ('input_0' is float32)"),
        (_misshapen, "the result is int8 [1, 6, 7, 18], but the file says int8 [1, 6, 7, 19]"),
        (_open, "Export it with fixed sizes"),
        (_short, "constant 'const_1' lacks some of its 3,402 values"),
        (_circular, "an operator depends on its own result"),
        (lambda model: model.operators.pop(0), "nothing computes 'const_1'"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, damage, expected):
    (model, outputs), path = built(CASES["conv"]), tmp_path / "m.tosa"
    damage(model)
    path.write_bytes(model.build(*outputs))
    assert expected in (message := refusal(path))
    assert "\n" not in message


def test_older_and_truncated_files_are_told_apart(tmp_path):
    (model, outputs), path = built(CASES["conv"]), tmp_path / "m.tosa"
    path.write_bytes(model.build(*outputs, version=(0, 80)))
    assert "is TOSA 0.80, and only 1.x can be read" in refusal(path)
    path.write_bytes(model.build(*outputs)[:900])
    assert "is truncated or corrupt" in refusal(path)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (lambda m, x: m.op("POW", [x, x], x.values), "pow_1 (pow): the NPU has no such operator"),
        (ONLY_U85["bitwise"], "(bitwise_and): only the U85 has it"),
        (
            on((1, 4, 2), lambda m, x: m.op("GATHER", [x, m.input((1, 4), "int32")], x.values)),
            "(gather): its indices are computed at run time, which only the U85",
        ),
        (
            lambda m, x: m.sums(x, m.input((4, 1, 1, 20))),
            "(conv2d): weights and bias must be const",
        ),
    ],
)
def test_an_operator_that_cannot_run_is_named(saved, case, expected):
    message = refusal(saved(case)[0])
    assert "no CPU to fall back on" in message
    assert expected in message


def test_an_operator_that_nothing_needs_is_no_obstacle(saved):
    path, _ = saved(lambda m, x: [m.op("POW", [x, x], x.values), m.negate(x)][1:])
    assert len(load_graph(path, as_device("ethos-u55-128"), ReadOptions()).part_order) == 1


def test_flags_for_other_formats_are_refused(saved):
    path, _ = saved(CASES["conv"])
    assert "Export the model at that shape" in refusal(path, input_shapes=(("", (1, 8, 8, 20)),))
    assert "holds its own constants" in refusal(path, constants="weights.npz")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_damaged_models_load_or_are_refused(tmp_path):
    chance, path, loaded = random.Random(0), tmp_path / "m.tosa", 0
    for _ in range(300):
        path.write_bytes(damaged_model(chance))
        try:
            loaded += bool(load_graph(path, as_device("ethos-u85-128"), ReadOptions()).part_order)
        except InputError as error:
            assert "\n" not in str(error) or "no CPU to fall back on" in str(error)
    assert 30 < loaded < 200
