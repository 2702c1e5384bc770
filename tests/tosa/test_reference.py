"""These need the extra `tosa`, and .ci/run gives them an environment of their own."""

import numpy as np
import pytest

import cascader
from cascader.commands.compiling import compile_plan
from cascader.containers.formats import parse_compiled
from cascader.errors import VerificationError
from tests.support.tosa_cases import CASES, every_case, sample_of

reference = pytest.importorskip("tosa_reference_model")


def test_the_values_that_the_other_tests_expect_are_the_references():
    for name, case, type in every_case(with_u85=True):
        sample = sample_of(case, type)
        outputs, status = reference.run(sample.data, sample.inputs)
        assert status == reference.GraphStatus.TOSA_VALID, (name, type)
        for found, wanted in zip(outputs, sample.outputs, strict=True):
            np.testing.assert_array_equal(found, wanted, f"{name}, {type}")


@pytest.mark.parametrize("type", ["int8", "int16"])
@pytest.mark.parametrize("name", ["residual in NCHW", "flattened", "ends"])
def test_plans_and_raw_output_verify(saved, name, type):
    path, _ = saved(CASES[name], type)
    plan = cascader.plan(path, "ethos-u55-128", optimise="size")
    for found in (
        cascader.verify(path, plan),
        compile_plan(path, plan, container="raw").verification,
    ):
        assert found.bit_exact
        assert found.reference == "the TOSA reference model"


def test_inner_tensors_are_compared_too(saved):
    path, _ = saved(lambda m, x: m.conv(m.conv(m.conv(x, 4), 4), 4))
    found = cascader.verify(path, cascader.plan(path, "ethos-u55-128"))
    assert any("(3 in all)" in line for line in found.checked)


def test_output_for_other_weights_fails(saved):
    path, _ = saved(CASES["conv"])
    plan = cascader.plan(path, "ethos-u55-128")
    compiled = parse_compiled(compile_plan(path, plan, container="raw").data, "raw")
    with pytest.raises(VerificationError, match="is not the reference's"):
        cascader.verify(saved(CASES["conv"], seed=1)[0], compiled)


def test_an_unpredictable_result_is_not_called_verified(saved):
    path, _ = saved(lambda m, x: m.rescale(m.widen(x, 1 << 20), 1 << 10))
    found = cascader.verify(path, cascader.plan(path, "ethos-u55-128"))
    assert not found.bit_exact
    assert "unpredictable" in found.verdict


def test_sums_of_48_bits_are_checked_by_what_follows_them(saved):
    def case(m, x):
        return m.matmul(m.reshape(x, (1, -1, 20)), m.input((1, 20, 4)))

    path, _ = saved(lambda m, x: m.rescale(case(m, x), channels=True), "int16")
    assert cascader.verify(path, cascader.plan(path, "ethos-u85-256")).bit_exact
    path, _ = saved(case, "int16")
    with pytest.warns(UserWarning, match="cannot take or give a tensor of 48 bits"):
        cascader.compile(path, "ethos-u85-256")
