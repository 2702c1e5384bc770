"""Limits that every NPU operator shares. Each answer names the limit and what broke it."""

import math

from msgspec.structs import replace

from cascader.device.description import Device
from cascader.device.families import Capability
from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import MAX_SHIFT, value_range
from cascader.operators.npu import UNIT, Filter, Operation

NPU_DTYPES = ("int8", "uint8", "int16", "int32")


def tensor_limits(layer: Layer, device: Device) -> str | None:
    """Why the NPU cannot hold one of the layer's tensors, if it cannot."""
    tensors = (tensor for tensor in (*layer.inputs, *layer.outputs) if tensor)
    return next(filter(None, map(_tensor_limit, tensors)), None)


def index_limits(layer: Layer, device: Device) -> str | None:
    """Like `tensor_limits`, for a layer whose outputs are indices and may be int64."""
    wide = all(tensor.dtype == "int64" for tensor in layer.outputs)
    return tensor_limits(replace(layer, outputs=()) if wide else layer, device)


def logic_limits(layer: Layer, device: Device) -> str | None:
    """Like `tensor_limits`, for a layer that only the U85 runs. It may hold booleans."""
    inputs, outputs = (
        tuple(tensor for tensor in side if tensor and (tensor.dtype != "bool" or 0 in tensor.shape))
        for side in (layer.inputs, layer.outputs)
    )
    reason = tensor_limits(replace(layer, inputs=inputs, outputs=outputs), device)
    if reason is None and not device.npu.can(Capability.LOGIC):
        return f"only the U85 has {layer.op}; this is {device.name}"
    return reason


def move_limits(layer: Layer, device: Device) -> str | None:
    """Like `tensor_limits`, but a U85 also takes booleans, and int64 as pairs of words."""
    if not device.npu.can(Capability.LOGIC):
        return tensor_limits(_without_int64(layer) if layer.op == "identity" else layer, device)
    return logic_limits(_without_int64(layer), device)


def sum_limits(layer: Layer, device: Device) -> str | None:
    """Like `tensor_limits`, but a U85 also takes sums of 48 bits beside a stated rescale."""
    if not device.npu.can(Capability.KEPT_SUMS) or not getattr(layer.operator, "rescale", None):
        return tensor_limits(layer, device)
    return tensor_limits(_without_int64(layer), device)


def _without_int64(layer: Layer) -> Layer:
    inputs, outputs = (
        tuple(t for t in side if t and (t.dtype != "int64" or 0 in t.shape))
        for side in (layer.inputs, layer.outputs)
    )
    return replace(layer, inputs=inputs, outputs=outputs)


def npu_dtype(tensor: Tensor) -> str:
    """A boolean is a byte that holds 0 or 1, and the NPU takes it for an int8."""
    return "int8" if tensor.dtype == "bool" else tensor.dtype


def register_limits(operation: Operation, filter: Filter | None) -> str | None:
    """Why the NPU's registers cannot hold an operation, if they cannot."""
    shifts = [operation.scale_a.shift, (operation.output_scale or UNIT).shift]
    if filter:
        shifts += [int(filter.shifts.min()), int(filter.shifts.max())]
    for shift in shifts:
        if not 0 <= shift <= MAX_SHIFT:
            return f"a scale's right shift is 0 to {MAX_SHIFT}, not {shift}"
    clamp = operation.clamp
    if (
        operation.ofm_dtype == "int32"
        and clamp
        and not -(1 << 15) <= clamp[0] <= clamp[1] < 1 << 15
    ):
        return f"int32 is clamped only within int16, not to {clamp[0]}..{clamp[1]}"
    return None


def _tensor_limit(tensor: Tensor) -> str | None:
    wide_bias = tensor.is_constant and tensor.dtype == "int64"
    if tensor.dtype not in NPU_DTYPES and not wide_bias:
        return f"the NPU takes {', '.join(NPU_DTYPES)}; {tensor.name!r} is {tensor.dtype}"
    if 0 in tensor.shape:
        return f"the NPU takes no empty tensor; {tensor.name!r} is {list(tensor.shape)}"
    quantization = tensor.quantization
    if quantization is None:
        return None
    if tensor.is_constant:  # converters give a dead channel's weights a scale of 0
        odd = [scale for scale in quantization.scales if not 0 <= scale < math.inf]
        return f"a scale is finite and not negative; {tensor.name!r} has {odd[0]}" if odd else None
    if len(quantization.scales) > 1:
        return f"a feature map has one scale; {tensor.name!r} has {len(quantization.scales)}"
    if not 0 < quantization.scale < math.inf:
        return f"a scale is positive and finite; that of {tensor.name!r} is {quantization.scale}"
    least, most = value_range(tensor.dtype) if tensor.element_bytes < 4 else (0, 0)
    if not least <= quantization.zero_point <= most:
        return (
            f"the zero point of {tensor.dtype} is {least} to {most}; "
            f"that of {tensor.name!r} is {quantization.zero_point}"
        )
    return None
