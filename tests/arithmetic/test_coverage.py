"""Every operator that Vela lists, in int8. `benchmarks/coverage.py` asks Vela itself."""

import pytest

import cascader
from tests.support.on_npu import exact_parts, npu_parts, reason
from tests.support.operator_cases import CASES
from tests.support.plans import DEVICE
from tests.support.tflite_checks import graph_of
from tests.support.tflite_models import ModelBuilder

LITERT_REFUSES = ["CONV_2D without a bias", "CONCATENATION, rescaled"]
BEYOND_A_LIMIT = {
    "FULLY_CONNECTED of 70,000": "not 70000",
    "REVERSE_V2 of 5,000": "4096",
}
EXACT = [case for case in CASES if case not in {*LITERT_REFUSES, *BEYOND_A_LIMIT, "NEG"}]


def built(case):
    model = ModelBuilder()
    return model, CASES[case](model)


@pytest.mark.parametrize("case", EXACT)
def test_it_runs_on_the_npu_and_is_bit_exact(case):
    assert exact_parts(*built(case))


@pytest.mark.parametrize("case", LITERT_REFUSES)
def test_it_runs_on_the_npu_without_a_reference(case):
    assert npu_parts(graph_of(*built(case)))


@pytest.mark.parametrize("case", BEYOND_A_LIMIT)
def test_it_is_left_to_the_cpu_with_the_limit(case):
    assert BEYOND_A_LIMIT[case] in reason(*built(case))


def test_quantised_negation_is_known_to_differ(tmp_path):
    model, result = built("NEG")
    path = model.save(tmp_path / "model.tflite", result)
    (part,) = npu_parts(graph_of(model, result))
    assert "stored integers" in part.inexact
    with pytest.raises(cascader.LimitError, match="no kernel for NEG of int8"):
        cascader.plan(path, DEVICE)
    assert "bit-exact" in reason(*built("NEG"), exact_only=True)
