"""Holds a compiled model against its original, both in the real TFLite Micro."""

from importlib import import_module

import numpy as np
import pytest

from cascader.commands.compiling import compile_plan


def micro():
    """The module `tests.support.micro`, or the test is skipped."""
    pytest.importorskip("tflite_micro")
    return import_module("tests.support.micro")


def runs_as_the_original(path, plan, inferences=3, has_fast_memory=True):
    """In just the arena and fast memory that `compile` asks for. Returns its result."""
    compiled = compile_plan(path, plan, verify=False)
    fast_bytes = (
        compiled.fast_memory_bytes if has_fast_memory and plan.device.dedicated_sram else None
    )
    ours = micro().Micro(compiled.data, compiled.arena_bytes, fast_bytes)
    original = micro().Micro(path.read_bytes())
    random = np.random.default_rng(0)
    for _ in range(inferences):
        inputs = ours.noise(random)
        for found, wanted in zip(ours.infer(inputs), original.infer(inputs), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
        if plan.search.keep_inputs or plan.search.separate_io_regions:
            for index, values in enumerate(inputs):
                assert ours.input_bytes(index, values.nbytes) == values.tobytes()
    return compiled
