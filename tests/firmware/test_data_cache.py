"""Generated C behind the write-back cache of `target_c/cache.h`, which every target here has."""

import numpy as np
import pytest

from tests.support import sample_models
from tests.support.firmware import check_on_target, generate, saved
from tests.support.target import Target, cache_flags
from tests.support.tflite_models import ModelBuilder

STREAMED = ("--stream-input", "--stream-output", "--optimise", "size")


def ragged():
    """Rows of 39 and 65 bytes, so that the CPU and the NPU share lines."""
    model = ModelBuilder()
    return model, [model.conv(model.conv(model.input((1, 9, 13, 3)), 16), 5)]


@pytest.fixture(scope="module")
def streamed(tmp_path_factory):
    path = saved(ragged, tmp_path_factory.mktemp("cache"))
    generate(path, *STREAMED)
    return path


@pytest.mark.parametrize("misalignment", [0, 16, None])
def test_rows_are_exact_wherever_the_arena_starts(streamed, misalignment):
    check_on_target(streamed, misalignment=misalignment)


def test_state_survives_others_that_write_in_its_last_line(tmp_path):
    path = saved(sample_models.streaming, tmp_path)
    generate(path, "-d", "ethos-u85-128")
    assert check_on_target(path)["KEPT_BYTES"] == 16 + 16


@pytest.mark.parametrize("verb", ["clean", "invalidate"])
def test_the_model_of_the_cache_notices_missing_maintenance(streamed, verb):
    idle = "(address,bytes)=((void)(address),(void)(bytes))"
    flags = [flag.replace(f"=cache_{verb}", idle) for flag in cache_flags()]
    with Target(streamed.parent, flags=flags) as target:
        assert target.self_test() == target.macros["ERROR_OUTPUTS"]


def test_between_calls_only_the_rows_are_maintained(streamed):
    with Target(streamed.parent) as target:
        target.init()
        before = target.line_operations
        target.run([np.zeros((1, 9, 13, 3), np.int8)])
        once = target.macros["ARENA_BYTES"] // 32
        # Two operations on up to 3 lines of a row, each way, and three on up to 4 that slide.
        assert once < target.line_operations - before <= once + 9 * (2 * 3 + 2 * 3 + 3 * 4)
