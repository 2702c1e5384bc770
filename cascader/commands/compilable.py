"""Refuses what cannot be compiled, and says why."""

from cascader.containers.c.functions import is_copy, obstacle_to_calling
from cascader.containers.formats import CONTAINERS, Container
from cascader.errors import InputError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.ends import cut_to_suggest
from cascader.graph.lookup import LookupPart
from cascader.graph.part import CpuPart, EthosuPart, Part, is_resource
from cascader.operators.flow import INNER_JUNCTION_OPS
from cascader.operators.rows import ROW_OPS
from cascader.options import ReadOptions, SearchOptions
from cascader.program.plan_file import Plan
from cascader.program.steps import CpuStep


def check_plan(plan: Plan, graph: CascaderGraph, container: str, *, has_cpu: bool) -> None:
    """`has_cpu` says that the model's format has operators that a runtime's kernels can run."""
    check_container(container, plan.search)
    check_compilable(plan.model.options)
    _check_whole(graph, plan)
    check_graph(graph, container, has_cpu=has_cpu, exact_only=plan.model.options.exact_only)


def check_graph(graph: CascaderGraph, container: str, *, has_cpu: bool, exact_only: bool) -> None:
    """What no schedule could change."""
    _check_exact(graph, has_cpu=has_cpu, exact_only=exact_only)
    if container == "c":
        _check_callable(graph)
        return
    _check_variables(graph)
    if not CONTAINERS[container].has_cpu_kernels:
        _check_all_on_npu(graph, CONTAINERS[container])


def check_container(container: str, search: SearchOptions) -> None:
    """Refuse options that the container's runtime cannot honour."""
    if container != "c" and (flags := " and ".join(search.flags_for_c)):
        raise InputError(
            f"No interpreter can honour {flags}, so {CONTAINERS[container].title} cannot be "
            "written. Compile to C, with -o net.c."
        )
    if container == "c" and search.separate_io_regions:
        raise InputError(
            "Generated C finds its inputs and outputs in the arena, so --separate-io-regions "
            "cannot apply. Leave it out."
        )
    if container == "c" and search.cop_format != "COP1":
        raise InputError(
            "Generated C works with every core driver, and most of those refuse --cop-format "
            f"{search.cop_format}. Leave it out."
        )


def check_compilable(options: ReadOptions) -> None:
    """Refuse what no plan could change."""
    if options.assume_int8:
        raise InputError(
            "--assume-int8 only estimates a float model. Quantise the model, then compile it."
        )


def _check_whole(graph: CascaderGraph, plan: Plan) -> None:
    for step in plan.steps:
        if isinstance(step, CpuStep) and step.pieces and step.op not in ROW_OPS:
            assert step.part is not None
            part = graph.part_order[step.part]
            raise InputError(
                f"Part {part.name} ({part.op}) runs on the CPU in stripes, which cannot be "
                "compiled: the runtime calls a CPU kernel once, on whole tensors. Take its "
                "propagators away, or pass --no-cascade."
            )


def _check_exact(graph: CascaderGraph, *, has_cpu: bool, exact_only: bool) -> None:
    """Refuse a graph whose compiled form would be a guess."""
    for part in graph.part_order:
        if fault := _fault(part, has_cpu, exact_only):
            cut = cut_to_suggest(graph) if isinstance(part, CpuPart) else ""
            raise InputError(f"Part {part.name} ({part.op}) cannot be compiled: {fault}{cut}")
    if not any(isinstance(part, EthosuPart | LookupPart) for part in graph.part_order):
        reasons = (f"{p.name}: {p.reason}" for p in graph.part_order if isinstance(p, CpuPart))
        cause = next(reasons, "it has no operator")
        is_float = any("float" in tensor.dtype for tensor in graph.tensor_order)
        raise InputError(
            f"There is nothing to compile, as nothing runs on the NPU ({cause})."
            + " Quantise it fully: activations to int8 or int16, and weights to int8." * is_float
        )


def _check_variables(graph: CascaderGraph) -> None:
    """Only generated C gives a variable of the plan a first value, or copies it on the CPU."""
    own = (t for t in graph.tensor_order if t.is_variable and not is_resource(t))
    is_copied = any(isinstance(part, CpuPart) and is_copy(part) for part in graph.part_order)
    if is_copied or not all(tensor.starts_at_rest for tensor in own):
        raise InputError(
            "The plan was made for generated C, and no other runtime can keep its variables so."
            " Compile to C, or without --plan."
        )


def _check_callable(graph: CascaderGraph) -> None:
    for part in graph.part_order:
        if isinstance(part, CpuPart) and (obstacle := obstacle_to_calling(part)):
            raise InputError(
                f"{part.op.upper()} ({part.layer}) cannot be a function in generated C: {obstacle}."
                " Compile a .tflite, or change the model."
            )


def _check_all_on_npu(graph: CascaderGraph, container: Container) -> None:
    parts = (part for part in graph.part_order if part.op not in INNER_JUNCTION_OPS)
    on_cpu = [part for part in parts if isinstance(part, CpuPart)]
    if not on_cpu:
        return
    reasons = {part.op.upper(): part.reason for part in reversed(on_cpu)}
    conversions = (
        (part.op == "quantize" and part.inputs[0] in graph.input_tensors)
        or (part.op == "dequantize" and part.output_tensor in graph.output_tensors)
        for part in on_cpu
    )
    remedy = (
        "They only convert the float inputs and outputs: --integer-io drops them."
        if all(conversions)
        else "Compile a .tflite, whose runtime has kernels for them, or C, which calls yours."
    )
    raise InputError(
        f"There is no interpreter in {container.title}, and these operators need the CPU:\n"
        + "".join(f"  {op}: {reason}\n" for op, reason in reversed(reasons.items()))
        + remedy
        + cut_to_suggest(graph, "\n")
    )


def _fault(part: Part, has_cpu: bool, exact_only: bool) -> str | None:
    if isinstance(part, CpuPart) and not has_cpu:
        return f"{part.reason}. Only a .tflite model has operators to leave to the CPU."
    if not isinstance(part, EthosuPart):
        return None
    if part.inexact and not has_cpu:
        return f"{part.inexact}."
    # What `exact_only` keeps on the NPU differs from LiteRT alone, and not from TFLite Micro.
    if part.inexact and not exact_only:
        return f"{part.inexact}. Compile without --plan."
    for tensor in part.inputs:
        if tensor.is_constant and tensor.root.values is None:
            return f"constant {tensor.name} has no values. Give them with --constants FILE.npz."
    return None
