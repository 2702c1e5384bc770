"""Elementwise and backward kernels, written once in TE.

`kernels.add(a, b)` and its like build TE tensors, for a model. `kernels.run("add", a, b)` compiles
the same formula and runs it on NumPy arrays. `defop` defines a kernel of your own.

Read `formulas` (what is computed), `schedules` (how), `library` (which variants exist), then
`launches` and `running` (how arrays of any shape reach a variant).
"""

# ruff: noqa: E402

from cascader.optional import require_installed

require_installed("tvm")

from cascader.kernels import library as library  # importing it defines the kernels
from cascader.kernels.building import build
from cascader.kernels.formulas import (
    add,
    add_scalar,
    backward_add,
    backward_add_scalar,
    backward_deg2rad,
    backward_multiply,
    backward_multiply_scalar,
    backward_rad2deg,
    backward_vadd,
    deg2rad,
    multiply,
    multiply_scalar,
    rad2deg,
    vadd,
)
from cascader.kernels.knobs import ConfigSpace, knob
from cascader.kernels.opdef import OpDef, defop, get, names
from cascader.kernels.running import KernelTiming, run, tune

__all__ = [
    "ConfigSpace",
    "KernelTiming",
    "OpDef",
    "add",
    "add_scalar",
    "backward_add",
    "backward_add_scalar",
    "backward_deg2rad",
    "backward_multiply",
    "backward_multiply_scalar",
    "backward_rad2deg",
    "backward_vadd",
    "build",
    "defop",
    "deg2rad",
    "get",
    "knob",
    "multiply",
    "multiply_scalar",
    "names",
    "rad2deg",
    "run",
    "tune",
    "vadd",
]
