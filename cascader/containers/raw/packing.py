"""A plan as raw output, or as ExecuTorch's delegate."""

from cascader.containers.compiled import DESCRIPTION, PROVEN_DESCRIPTION
from cascader.containers.formats import Cargo, Packed
from cascader.containers.raw import delegate, npz
from cascader.containers.raw.call import call_of


def pack_npz(cargo: Cargo) -> Packed:
    plan = cargo.plan
    call = call_of(cargo.graph, plan)
    description = PROVEN_DESCRIPTION if plan.must_be_proven else DESCRIPTION
    kept_bytes = sum(variable.size for variable in call.variables)
    data = npz.pack(call, description)
    return Packed(data, call.arena_bytes, kept_bytes, flash_bytes=call.stored_bytes)


def pack_delegate(cargo: Cargo) -> Packed:
    call = call_of(cargo.graph, cargo.plan)
    data = delegate.pack(call)
    return Packed(data, call.arena_bytes, flash_bytes=len(data))
