"""Rows of a table by computed indices, as for an embedding."""

import math

from cascader.device.description import Device
from cascader.graph.layer import Layer
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.operators.layers import Lookup

_MOST_REPEATS = 0xFFFF  # on each axis of a transfer


def _limits(layer: Layer, device: Device) -> str | None:
    if not device.npu.traits.has_extended_operators:
        return (
            f"its indices are computed at run time, which only the U85 takes; this is {device.name}"
        )
    return None


@legalizes(Lookup.op_name, inputs=2, constraint=_limits)
def look_up_rows(builder: Builder) -> None:
    table, indices, result = builder.input(0), builder.input(1), builder.output
    batches = builder.operator(Lookup).batches
    require(table.dtype in ("int8", "uint8", "int16", "int32", "bool"), f"it reads {table.dtype}")
    require(table.dtype == result.dtype, f"it keeps {table.dtype}, but gives {result.dtype}")
    require(table.size and result.size, "it has an empty tensor")
    is_narrow = indices.dtype == "int32"
    require(
        is_narrow or (indices.dtype, batches) == ("int64", 1), f"its indices are {indices.dtype}"
    )
    count = max(math.prod(indices.shape) // batches, batches)
    require(count <= _MOST_REPEATS, f"it takes at most {_MOST_REPEATS:,} indices, not {count:,}")
    builder.look_up(batches, table, indices)
