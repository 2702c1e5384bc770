"""How the registry decides what becomes of a layer.

docs/matchers.md lists the attributes. A `lower` rule may raise `Declined`.

A plug-in's rule under the layer's own `op` comes first, then any rule under the usual name of its
description. The built-in ones are at level 10.
"""

from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from cascader.device.description import Device
from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building import constraints, cpu_cost
from cascader.legalize.building.builder import Builder, Declined
from cascader.operators.layers import Opaque
from cascader.options import Leanness, ReadOptions
from cascader.registry import Op, UnknownOperatorError, register_op_attr

Rule = Callable[[Builder], None]
Constraint = Callable[[Layer, Device], str | None]

_KERNELS = "cascader.legalize.rules.kernels"
_BUILT_IN: list[object] = [cpu_cost.cycles]


def legalizes(
    *ops: str, inputs: int = -1, constraint: Constraint = constraints.tensor_limits
) -> Callable[[Rule], Rule]:
    """Register a built-in rule for `ops`, with its constraint and the usual CPU cost."""

    def register(function: Rule) -> Rule:
        _BUILT_IN.extend(rule for rule in (function, constraint) if rule not in _BUILT_IN)
        for op in ops:
            register_op_attr(op, "lower", function)
            register_op_attr(op, "npu_constraint", constraint)
            register_op_attr(op, "cpu_cycles", cpu_cost.cycles)
            register_op_attr(op, "num_inputs", inputs)
        return function

    return register


def on_npu(
    layer: Layer, device: Device, options: ReadOptions, given: Collection[Tensor] = ()
) -> Builder:
    """The layer's Parts, not yet committed. Raises `Declined`."""
    rule = _attribute(layer, "lower")
    if rule is None:
        opaque = layer.operator if isinstance(layer.operator, Opaque) else None
        raise Declined(opaque.reason if opaque else f"the NPU has no {layer.op} operator")
    if reason := _attribute(layer, "npu_constraint", constraints.tensor_limits)(layer, device):
        raise Declined(reason)
    builder = Builder(layer, device, options, given)
    try:
        rule(builder)
    except Declined:
        if not builder.has_lean_form or options.leanness < Leanness.LEAN_FORMS:
            raise
        # A form that only saves SRAM must never cost a layer its place on the NPU.
        return on_npu(layer, device, replace(options, leanness=0), given)
    return builder


def on_cpu(layer: Layer, reason: str, device: Device, options: ReadOptions) -> Builder:
    """The layer as one CPU Part, not yet committed."""
    builder = Builder(layer, device, options)
    cycles = _attribute(layer, "cpu_cycles", cpu_cost.cycles)(layer)
    builder.cpu(reason, int(cycles), layer.macs)
    if propagators := _attribute(layer, "cpu_propagators"):
        builder.parts[0].propagators = propagators(layer)
        # The library's kernels are compiled for whole, contiguous arrays.
        builder.parts[0].runs_whole = getattr(propagators, "__module__", "") == _KERNELS
    return builder


def _attribute(layer: Layer, key: str, default: Any = None) -> Any:
    # A built-in rule reads the description, so one under another description's name is no use.
    named, described = (_look_up(name, key) for name in (layer.op, layer.operator.op_name))
    return (named if named and named not in _BUILT_IN else described) or default


def _look_up(name: str, key: str) -> Any:
    try:
        return Op.get(name).get_attr(key)
    except UnknownOperatorError:
        return None
