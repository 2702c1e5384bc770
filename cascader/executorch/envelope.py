"""A bound on what a `.pte` holds beside its delegates' constants and commands.

The file is written long after the last delegate is compiled, so this is worked out from the
partitioned graph. Each size is of a record in ExecuTorch's program.fbs, rounded up.
"""

import math
from collections.abc import Iterator
from typing import Any

from cascader.containers.raw import delegate
from cascader.device.memory import ALIGNMENT
from cascader.integers import round_up

_SEGMENT_ALIGNMENT = 128  # ExecuTorch's default
_METHOD_BYTES = 768  # with the file's headers, and the structure of the inputs and outputs
_CALL_BYTES = 128  # an instruction, and the name of its kernel
_NUMBER_BYTES = 48
_TENSOR_BYTES = 128
_SPEC_BYTES = 32  # beside its key and its value


def envelope_bytes(partitioned: Any) -> int:
    """Of a `PartitionResult`, with ExecuTorch's default settings."""
    program, delegates = partitioned.tagged_exported_program, partitioned.partition_tags
    signature = program.graph_signature
    stored = {
        *signature.inputs_to_parameters,
        *signature.inputs_to_buffers,
        *signature.inputs_to_lifted_tensor_constants,
    }
    specs = (spec for each in delegates.values() for spec in each.compile_specs)
    return (
        _METHOD_BYTES
        + _SEGMENT_ALIGNMENT
        + len(delegates) * (delegate.FRAME_BYTES + _CALL_BYTES + 2 * _SEGMENT_ALIGNMENT)
        + sum(_SPEC_BYTES + len(spec.key) + len(spec.value) for spec in specs)
        + len(signature.buffers_to_mutate) * (_CALL_BYTES + 2 * _TENSOR_BYTES)
        + sum(_graph_bytes(program.graph_module, stored))
    )


def _graph_bytes(module: Any, stored: set[str]) -> Iterator[int]:
    for node in module.graph.nodes:
        tag, tensors = _tag(node), _tensors(node)
        readers = {_tag(user) for user in node.users} - {tag}
        if tag is None or readers:
            ends = len(readers - {None}) + (tag is not None)
            yield len(tensors) * (_TENSOR_BYTES + ends * (delegate.END_BYTES + _NUMBER_BYTES))
        if tag is not None:
            continue
        if node.name in stored:
            sizes = (math.prod(each.shape) * each.element_size() for each in tensors)
            yield sum(_NUMBER_BYTES + round_up(size, ALIGNMENT) for size in sizes)
        elif node.op == "call_function":
            yield _CALL_BYTES + _NUMBER_BYTES * _numbers(node)
        elif node.op == "get_attr" and hasattr(inner := getattr(module, node.target), "graph"):
            yield from _graph_bytes(inner, set())
            yield _CALL_BYTES * len(inner.graph.nodes)  # the jumps and moves around an arm


def _tag(node: Any) -> str | None:
    tag: str | None = node.meta.get("delegation_tag")
    return tag


def _tensors(node: Any) -> list[Any]:
    value = node.meta.get("val")
    results = value if isinstance(value, list | tuple) else [value]
    return [each for each in results if hasattr(each, "shape")] if node.op != "output" else []


def _numbers(node: Any) -> int:
    """Each argument is a value of its own, even a default, and so is each item of a list."""
    given = [*node.args, *node.kwargs.values()]
    declared = getattr(getattr(node.target, "_schema", None), "arguments", ())
    values = [*given, *(each.default_value for each in declared[len(node.args) :])]
    return sum(1 + len(each) if isinstance(each, list | tuple) else 1 for each in values)
