"""`--integer-io`: a model that is quantised inside, without its floating-point ends."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer, Network
from cascader.graph.tensor import Tensor

INTEGER_IO_NOTE = "--integer-io"  # begins each note that says what the firmware must now do


def with_integer_ends(network: Network) -> Network:
    """`network`, from the result of each input's QUANTIZE to the operand of each DEQUANTIZE."""
    ends = {*network.inputs, *network.outputs}
    inner: dict[Tensor, Tensor] = {}
    dropped: set[Layer] = set()
    for layer in network.layers:
        if layer.op not in ("quantize", "dequantize") or len(layer.outputs) != 1:
            continue
        source, result = layer.inputs[0], layer.outputs[0]
        if source is None or source.is_constant or source.is_variable:
            continue
        if result in network.outputs and _stands_for(source, result) and source not in ends:
            inner[result] = source  # the layer stays if something else reads its result
            ends.add(source)
        elif source in network.inputs and _stands_for(result, source) and result not in ends:
            readers = sum(source in other.inputs for other in network.layers)
            if readers == 1 and source not in network.outputs:
                inner[source] = result
                ends.add(result)
                dropped.add(layer)
    notes = (
        _note("write round(real / scale) + zero point to", network.inputs, inner),
        _note("read real = scale * (stored - zero point) from", network.outputs, inner),
        _left_note([t for t in (*network.inputs, *network.outputs) if t not in inner]),
    )
    return replace(
        network,
        layers=tuple(layer for layer in network.layers if layer not in dropped),
        inputs=tuple(inner.get(tensor, tensor) for tensor in network.inputs),
        outputs=tuple(inner.get(tensor, tensor) for tensor in network.outputs),
        notes=(*filter(None, notes), *network.notes),
    )


def _stands_for(integers: Tensor, reals: Tensor) -> bool:
    quantization = integers.quantization
    has_one_scale = quantization is not None and len(quantization.scales) == 1
    return "float" in reals.dtype and "int" in integers.dtype and has_one_scale


def _note(duty: str, ends: Sequence[Tensor], inner: dict[Tensor, Tensor]) -> str | None:
    listed = [
        f"{end.name!r} ({inner[end].dtype}, scale {np.float32(quantization.scale)!s}, "
        f"zero point {quantization.zero_point})"
        for end in ends
        if end in inner and (quantization := inner[end].quantization)
    ]
    return f"{INTEGER_IO_NOTE}: the firmware must {duty} {', '.join(listed)}." if listed else None


def _left_note(ends: Sequence[Tensor]) -> str | None:
    names = ", ".join(repr(tensor.name) for tensor in ends if "float" in tensor.dtype)
    reason = "no QUANTIZE or DEQUANTIZE of its own stands between it and the rest of the model"
    return f"{INTEGER_IO_NOTE} leaves {names} in floating point: {reason}." if names else None
