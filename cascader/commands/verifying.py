"""Proves a plan or a compiled model by replaying it. See docs/verification.md."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from cascader.checker.compiled_proof import verify_compiled
from cascader.checker.findings import Verification
from cascader.checker.machine import Progress
from cascader.checker.plan_proof import prove_plan
from cascader.commands.keywords import Keywords
from cascader.commands.opening import opened
from cascader.containers.compiled import CompiledModel
from cascader.containers.formats import container_of, read_compiled
from cascader.errors import InputError
from cascader.files import C_SUFFIXES, StrPath, read_bytes
from cascader.frontends.tflite.model import MAX_FILE_BYTES
from cascader.graph.cascader_graph import CascaderGraph
from cascader.migrations.plans import claims_proven
from cascader.options import ENDS, ReadOptions
from cascader.program.plan_file import Plan
from cascader.program.plan_io import read_plan

if TYPE_CHECKING:
    from cascader.frontends.te.graph import TEGraph

__all__ = ["Verification", "verify", "verify_compiled"]


def verify(
    model: "StrPath | CascaderGraph | TEGraph",
    result: Plan | CompiledModel | StrPath,
    *,
    constants: StrPath | None = None,
    tolerance: int = 0,
    progress: Progress | None = None,
    inputs: str | Sequence[str] = (),
    outputs: str | Sequence[str] = (),
    integer_io: bool = False,
    allow_unproven: bool = False,
) -> Verification:
    """Replay `result`, a plan or a compiled model or the path of either, against `model`.

    Returns what was and was not checked, or raises VerificationError at the first fault.
    `constants` is the .npz file of a .te model, if a plan does not say where it is. `tolerance` is
    the greatest difference from the reference that a compiled model's results may show. `progress`
    is called with the number of steps done and the number in all. `inputs`, `outputs` and
    `integer_io` are as a compiled model was made; a plan says so itself. With `allow_unproven`,
    steps that Arm's compilers never emit are named and are no fault, whatever `result` claims.
    """
    if isinstance(result, str | PathLike):
        is_compiled = container_of(read_bytes(result, MAX_FILE_BYTES)) is not None
        is_compiled |= Path(result).suffix.lower() in C_SUFFIXES
        result = read_compiled(result) if is_compiled else read_plan(result)
    ends = Keywords(inputs=inputs, outputs=outputs, integer_io=integer_io).options(ReadOptions)
    options = result.model.options if isinstance(result, Plan) else ends
    for name in ENDS:
        if getattr(ends, name) and getattr(ends, name) != getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            how = f"with other {flag}" if getattr(options, name) else f"without {flag}"
            raise InputError(f"The plan was made {how}. Leave it out, or plan again.")
    if constants is not None:
        options = replace(options, constants=str(constants))
    if isinstance(result, Plan):
        plan, subject = opened(model, result, options)
        allow_unproven |= not claims_proven(result)
        return prove_plan(subject, plan, progress, allow_unproven=allow_unproven)
    if not isinstance(model, str | PathLike):
        raise InputError("A compiled model is verified against a model's file. Give its path.")
    return verify_compiled(
        model,
        result,
        options=options,
        tolerance=tolerance,
        progress=progress,
        allow_unproven=allow_unproven,
    )
