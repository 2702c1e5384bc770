"""Proves a plan or a compiled model by replaying it. See docs/verification.md."""

import hashlib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from cascader.checker.compiled_proof import verify_compiled
from cascader.checker.findings import Verification
from cascader.checker.machine import Progress
from cascader.checker.plan_proof import check_same_graph, prove_plan
from cascader.commands.keywords import Keywords
from cascader.containers.compiled import CompiledModel
from cascader.containers.formats import container_of, read_compiled
from cascader.errors import InputError
from cascader.files import C_SUFFIXES, StrPath, read_bytes
from cascader.frontends.front_end import FrontEnd
from cascader.frontends.loader import front_end_of
from cascader.frontends.tflite.model import MAX_FILE_BYTES
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.rows import with_streams
from cascader.migrations.plans import claims_proven, migrated
from cascader.options import ENDS, ReadOptions
from cascader.program.plan_file import Plan
from cascader.program.plan_io import read_plan
from cascader.records.restoring import restored

if TYPE_CHECKING:
    from cascader.frontends.te.graph import TEGraph

__all__ = ["Verification", "graph_of", "opened", "verify", "verify_compiled"]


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


def opened(model: object, plan: Plan, options: ReadOptions | None = None) -> tuple[Plan, FrontEnd]:
    """The plan in today's version, and its model holding the plan's own graph.

    Refuses a plan for another model. `options` replace those that the plan was read with.
    """
    options = options or plan.model.options
    _check_files(model, plan, options)
    subject = front_end_of(model, plan.device, options)
    if isinstance(model, CascaderGraph):
        graph = with_streams(model, plan.search, plan.device)
        check_same_graph(graph, plan)
        subject.adopt(graph, graph)
        return plan, subject
    if plan.graph is None:
        plan = migrated(subject, plan)
    subject.adopt(*restored(plan, subject.constants))
    return plan, subject


def graph_of(model: StrPath, plan: Plan) -> CascaderGraph:
    """The graph that `plan` was made for."""
    return opened(model, plan)[1].graph


def _check_files(model: object, plan: Plan, options: ReadOptions) -> None:
    if isinstance(model, str | PathLike):
        _check_hash(model, plan.model.sha256, "model")
    if options.constants:
        _check_hash(options.constants, plan.model.constants_sha256, "file of constants")


def _check_hash(path: StrPath, planned: str | None, what: str) -> None:
    if planned and hashlib.sha256(read_bytes(path, MAX_FILE_BYTES)).hexdigest() != planned:
        raise InputError(
            f"The plan is for another {what}, or {path} has changed since it was planned. "
            "Plan it again."
        )
