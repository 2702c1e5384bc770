"""A plan as a .tflite file."""

from cascader.containers.formats import Cargo, Packed
from cascader.containers.tflite.needs import with_runtime_needs
from cascader.optional import require_installed


def pack(cargo: Cargo) -> Packed:
    require_installed("ai_edge_litert")
    from cascader.containers.tflite.emit import emit  # LiteRT's schema is slow to import

    plan = with_runtime_needs(cargo.plan, cargo.graph, cargo.model)  # a stored plan may lack them
    data = emit(cargo.graph, plan, cargo.model)
    return Packed(data, plan.summary.arena_bytes, plan=plan, flash_bytes=len(data))
