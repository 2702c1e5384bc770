"""A plan together with the model that it was made for."""

import hashlib
from os import PathLike

from cascader.errors import InputError
from cascader.files import StrPath, read_bytes
from cascader.frontends.front_end import FrontEnd
from cascader.frontends.loader import front_end_of
from cascader.frontends.tflite.model import MAX_FILE_BYTES
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.rows import with_streams
from cascader.options import ReadOptions
from cascader.program.plan_file import Plan
from cascader.records.restoring import restored


def opened(model: object, plan: Plan, options: ReadOptions | None = None) -> tuple[Plan, FrontEnd]:
    """The plan in today's version, and its model holding the plan's own graph.

    Refuses a plan for another model. `options` replace those that the plan was read with.
    """
    options = options or plan.model.options
    _check_files(model, plan, options)
    subject = front_end_of(model, plan.device, options)
    if isinstance(model, CascaderGraph):
        from cascader.checker.plan_proof import check_same_graph

        graph = with_streams(model, plan.search, plan.device)
        check_same_graph(graph, plan)
        subject.adopt(graph, graph)
        return plan, subject
    if plan.graph is None:
        from cascader.migrations.plans import migrated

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
