"""Changes the ends of a .tosa file. A flatbuffer's offsets point forwards, so a list of tables can
shrink where it lies, and a new list of names can follow the file.
"""

import struct
from collections.abc import Sequence

from cascader.frontends.tosa.model import INPUTS_SLOT, OUTPUTS_SLOT, TosaModel, main_block
from cascader.frontends.tosa.schema import HELD_AS
from cascader.graph.ends import cut
from cascader.graph.layer import Layer, Network
from cascader.graph.tensor import Tensor
from cascader.operators.layers import Opaque
from cascader.options import ReadOptions

_OPERATORS_SLOT, _TENSORS_SLOT, _SHAPES_SLOT = 1, 2, 5  # of a block
_RESULTS_SLOT = 4  # of an operator


def cut_model(model: TosaModel, options: ReadOptions) -> tuple[TosaModel, tuple[str, ...]]:
    """The model between the ends that `options` name, with a file of its own; and notes.

    Its tensors keep their indices.
    """
    if not options.is_cut:
        return model, ()
    network = cut(_skeleton(model), options)
    kept = {layer.source for layer in network.layers}
    operators = [each for index, each in enumerate(model.operators) if index in kept]
    inputs, outputs = (
        tuple(tensor.source for tensor in side if tensor.source is not None)
        for side in (network.inputs, network.outputs)
    )
    names = [record.name for record in model.tensors[: model.main_tensors]]
    made = {names[index] for each in operators for index in each.outputs if index < len(names)}
    block, file = main_block(model.data), bytearray(model.data)
    results = [set(table.texts(_RESULTS_SLOT)) for table in block.tables(_OPERATORS_SLOT)]
    used = {names[index] for index in inputs}.union(*(each for each in results if each & made))
    keeps = {
        _OPERATORS_SLOT: [bool(each & made) for each in results],
        **{s: [t.text(0) in used for t in block.tables(s)] for s in (_TENSORS_SLOT, _SHAPES_SLOT)},
    }
    for slot, keep in keeps.items():
        if (field := block.position(slot)) is not None:
            _shrink(file, field, keep)
    data = with_names(bytes(file), INPUTS_SLOT, [tensor.name for tensor in network.inputs])
    data = with_names(data, OUTPUTS_SLOT, [tensor.name for tensor in network.outputs])
    smaller = model._replace(operators=operators, inputs=inputs, outputs=outputs, data=data)
    return smaller, network.notes


def _skeleton(model: TosaModel) -> Network:
    """Which operator reads and writes what, so that those cut off need not be understood."""
    constants = {i for each in model.operators if "CONST" in each.code for i in each.outputs}
    tensors = [
        Tensor(record.shape, HELD_AS[record.type], i in constants, name=record.name, source=i)
        for i, record in enumerate(model.tensors)
    ]
    for tensor in tensors[model.main_tensors :]:  # no cut goes through the arm of a condition
        tensor.name = ""

    def at(indices: Sequence[int]) -> tuple[Tensor, ...]:
        return tuple(tensors[index] for index in indices)

    layers = (
        Layer("", each.code.lower(), Opaque(""), at(each.inputs), at(each.outputs), index)
        for index, each in enumerate(model.operators)
    )
    return Network(tuple(layers), at(model.inputs), at(model.outputs))


def _shrink(file: bytearray, field: int, keep: Sequence[bool]) -> None:
    start = field + struct.unpack_from("<I", file, field)[0] + 4
    offsets = struct.unpack_from(f"<{len(keep)}I", file, start)
    places = [place for place, is_kept in enumerate(keep) if is_kept]
    moved = [offsets[old] + 4 * (old - new) for new, old in enumerate(places)]
    struct.pack_into(f"<I{len(moved)}I", file, start - 4, len(moved), *moved)


def with_names(data: bytes, slot: int, names: Sequence[str]) -> bytes:
    """With another list of inputs or of outputs."""
    field = main_block(data).position(slot)
    if field is None:  # a model without inputs
        return data
    file = bytearray(data + bytes(-len(data) % 4))
    struct.pack_into("<I", file, field, len(file) - field)
    entries = len(file) + 4
    file += struct.pack(f"<I{4 * len(names)}x", len(names))
    for number, name in enumerate(map(str.encode, names)):
        entry = entries + 4 * number
        struct.pack_into("<I", file, entry, len(file) - entry)
        file += struct.pack("<I", len(name)) + name + bytes(4 - len(name) % 4)
    return bytes(file)
