"""Decodes a .tosa file into plain records: integer tensors, and operators with producers first."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascader.errors import InputError
from cascader.files import StrPath, read_bytes
from cascader.frontends.foreign_files import describe_foreign
from cascader.frontends.tflite.flatbuffer import Flatbuffer, MalformedError, Table
from cascader.frontends.tflite.model import MAX_FILE_BYTES, MAX_RANK, MAX_TENSORS
from cascader.frontends.tosa import schema

MAX_ELEMENTS = 2**29  # of one tensor

INPUTS_SLOT, OUTPUTS_SLOT = 3, 4  # of a block
_DEEPEST_NESTING = 16

_Indices = tuple[int, ...]  # of tensors


class TosaTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str  # a key of `schema.HELD_AS`
    data: NDArray[np.uint8]

    def values(self) -> NDArray[Any]:
        """Of a constant. The shape counts: ExecuTorch stores more zero points than it says."""
        count, dtype = math.prod(self.shape), np.dtype(schema.HELD_AS[self.type])
        bits = {"int4": 4, "int48": 48}.get(self.type, 8 * dtype.itemsize)
        data = self.data[: (count * bits + 7) // 8]
        if 8 * data.size < count * bits:
            raise MalformedError(f"constant {self.name!r} lacks some of its {count:,} values")
        if self.type == "int4":
            values = np.stack([data << 4, data], axis=1).view(np.int8).reshape(-1)[:count] >> 4
        elif self.type == "int48":
            values = np.pad(data.reshape(count, 6), ((0, 0), (2, 0))).view("<i8") >> 16
        else:
            values = data != 0 if self.type == "bool" else data.view(dtype.newbyteorder("<"))
        return values.reshape(self.shape)


class TosaOperator(NamedTuple):
    code: str
    attributes: Mapping[str, Any]
    inputs: tuple[int, ...]  # indices of tensors
    outputs: tuple[int, ...]
    loop: "TosaLoop | None" = None


class TosaLoop(NamedTuple):
    """Its operator's outputs are the state, which both blocks read.

    The operator's inputs are the first state, and then whatever else the blocks read from outside.
    """

    test: Sequence[TosaOperator]
    verdict: int
    stated_verdict: int  # the file's, before the conditions around the loop have had their say
    body: Sequence[TosaOperator]
    results: tuple[int, ...]  # the next state
    most_rounds: int | None = None


class TosaModel(NamedTuple):
    tensors: Sequence[TosaTensor]  # the file's tensors, then its shapes
    operators: Sequence[TosaOperator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    data: bytes  # the whole file
    main_tensors: int  # how many are the main block's. Those of other blocks follow.


class _UnsuitableError(Exception):
    """The file is sound, but not for an Ethos-U. The message ends a sentence that names it."""


def read_tosa_model(path: StrPath) -> TosaModel:
    data = read_bytes(path, MAX_FILE_BYTES)
    if data[4:8] != schema.IDENTIFIER:
        raise InputError(f"{path} is {describe_foreign(data, Path(path).suffix)}.")
    try:
        return _decode(data)
    except _UnsuitableError as error:
        raise InputError(f"{path} {error}.") from None
    except MalformedError as error:
        raise InputError(f"{path} is truncated or corrupt: {error}. Export it again.") from None


def main_block(data: bytes) -> Table:
    """Any others are the bodies of conditions and loops."""
    root = Flatbuffer(data).root()
    _require_version(root.table(0))
    blocks = [block for region in root.tables(1)[:1] for block in region.tables(1)]
    if not blocks:
        raise MalformedError("it holds no graph")
    return blocks[0]


def _require_version(version: Table | None) -> None:
    if version is None:
        raise MalformedError("it states no version")
    # Files from before 1.0 leave out a major version of 0, and number their operators otherwise.
    major, minor = version.number(0, "i"), version.number(1, "i")
    if major != 1:
        raise _UnsuitableError(
            f"is TOSA {major}.{minor}, and only 1.x can be read. Export it as TOSA 1.0, as "
            "ExecuTorch does from version 1.0"
        )


def _decode(data: bytes) -> TosaModel:
    main = main_block(data)
    regions = Flatbuffer(data).root().tables(1)
    flat = _Flattener({each.text(0): each for region in regions for each in region.tables(1)})
    inputs, outputs = flat.add(main, None, 0)
    if not outputs:
        raise MalformedError("it has no output")
    ordered = _producers_first(flat.outermost, inputs, outputs, flat.tensors)
    return TosaModel(flat.tensors, ordered, inputs, outputs, data, main.length(2) + main.length(5))


class _Flattener:
    """Lays both arms of each condition out in the block around it, and all constants in the first.

    A COND_IF that is left takes its condition as a number, a result of the arm for 0 and the same
    of the arm for 1. So there is one for each result.
    """

    def __init__(self, blocks: Mapping[str, Table]) -> None:
        self._blocks = blocks
        self.tensors: list[TosaTensor] = []
        self.outermost: list[TosaOperator] = []
        self.operators = self.outermost  # of the block that is being read
        self._arms: list[tuple[int, int]] = []  # around it: a condition's number, and its value

    def add(self, block: Table, given: _Indices | None, depth: int) -> tuple[_Indices, _Indices]:
        """The block's inputs and outputs. An arm is `given` the first."""
        if depth > _DEEPEST_NESTING:
            raise _UnsuitableError(f"has conditions or loops nested over {_DEEPEST_NESTING} deep")
        sizes = len(self.tensors), len(self.operators)
        if max(sizes) + max(map(block.length, (1, 2, 5))) > MAX_TENSORS:
            raise _UnsuitableError(
                f"is too large: it has over {MAX_TENSORS:,} tensors or operators"
            )
        own = [*map(_tensor, block.tables(2)), *map(_shape, block.tables(5))]
        indices = {tensor.name: index for index, tensor in enumerate(own, len(self.tensors))}
        self.tensors += own

        def named(table: Table, slot: int) -> _Indices:
            try:
                return tuple(indices[name] for name in table.texts(slot))
            except KeyError as error:
                raise MalformedError(f"there is no tensor {error}") from None

        if given is not None:
            self._require_alike(
                named(block, INPUTS_SLOT), given, f"the inputs of {block.text(0)!r}"
            )
            indices |= zip(block.texts(3), given, strict=True)
        for table in block.tables(1):
            operator = TosaOperator(*_code_and_attributes(table), named(table, 3), named(table, 4))
            if operator.code == "COND_IF":
                self._add_condition(operator, depth + 1)
            elif operator.code == "WHILE_LOOP":
                self._add_loop(operator, depth + 1)
            else:
                (self.outermost if "CONST" in operator.code else self.operators).append(operator)
        return named(block, INPUTS_SLOT), named(block, OUTPUTS_SLOT)

    def _add_condition(self, operator: TosaOperator, depth: int) -> None:
        tested = self._tested(operator.inputs[:1], operator.code)
        number = len(self.tensors)
        self.tensors.append(tested._replace(name=f"{tested.name}/number", type="int32"))
        self.operators.append(TosaOperator("CAST", {}, operator.inputs[:1], (number,)))
        arms = []
        for value, key in enumerate(("else_graph", "then_graph")):
            self._arms.append((number, value))
            name = operator.attributes[key]
            arms.append(self.add(self._block(name), operator.inputs[1:], depth)[1])
            self._arms.pop()
            self._require_alike(arms[-1], operator.outputs, f"the results of {name!r}")
        for result, *choices in zip(operator.outputs, *arms, strict=True):
            self.operators.append(TosaOperator("COND_IF", {}, (number, *choices), (result,)))

    def _add_loop(self, operator: TosaOperator, depth: int) -> None:
        """What the body gives back as it came is no state, so weights among that stay constant."""
        test, body = map(self._block, operator.attributes.values())
        self._require_alike(operator.inputs, operator.outputs, "the results of a loop")
        sides = operator.inputs, operator.outputs, body.texts(INPUTS_SLOT), _results_of(body)
        if len({*map(len, sides)}) > 1:
            raise MalformedError(f"the ends of {body.text(0)!r} are not those of its operator")
        given = tuple(first if a == b else last for first, last, a, b in zip(*sides, strict=True))
        changing = [n for n, index in enumerate(given) if index in operator.outputs]
        outer, state = self.operators, tuple(given[n] for n in changing)
        self.operators = tests = list[TosaOperator]()
        stated = self.add(test, given, depth)[1]
        self._tested(stated, operator.code)
        verdict = self._guarded(*stated)
        self.operators = work = list[TosaOperator]()
        results = self.add(body, given, depth)[1]
        self._require_alike(results, given, f"the results of {body.text(0)!r}")
        # The state is overwritten piece by piece, so no result may be a piece of it.
        results = tuple(self._copy(i) if i in state else i for i in (results[n] for n in changing))
        self.operators = outer
        made = {*state, *(index for each in (*tests, *work) for index in each.outputs)}
        read = (verdict, *results, *(index for each in (*tests, *work) for index in each.inputs))
        outside = tuple(dict.fromkeys(index for index in read if index not in made))
        tests, work = (
            _producers_first(each, (*state, *outside), ends, self.tensors)
            for each, ends in ((tests, (verdict,)), (work, results))
        )
        inputs = *(operator.inputs[n] for n in changing), *outside
        if state:
            loop = TosaLoop(tests, verdict, stated[0], work, results)
            outer.append(TosaOperator(operator.code, {}, inputs, state, loop))
        for index, result in zip(given, operator.outputs, strict=True):
            outer += [TosaOperator("IDENTITY", {}, (index,), (result,))] * (index != result)

    def _guarded(self, verdict: int) -> int:
        """Both arms of a condition are computed, and a loop in the wrong one might never end."""
        for number, value in self._arms:
            never, guarded = self._like(verdict, "never"), self._like(verdict, "guarded")
            self.tensors[never] = self.tensors[never]._replace(data=np.zeros(1, np.uint8))
            self.outermost.append(TosaOperator("CONST", {}, (), (never,)))
            choices = (never, verdict) if value else (verdict, never)
            self.operators.append(TosaOperator("COND_IF", {}, (number, *choices), (guarded,)))
            verdict = guarded
        return verdict

    def _copy(self, index: int) -> int:
        self.operators.append(TosaOperator("IDENTITY", {}, (index,), (self._like(index, "moved"),)))
        return len(self.tensors) - 1

    def _like(self, index: int, role: str) -> int:
        self.tensors.append(self.tensors[index]._replace(name=f"{self.tensors[index].name}/{role}"))
        return len(self.tensors) - 1

    def _block(self, name: str) -> Table:
        if name not in self._blocks:
            raise MalformedError(f"there is no block {name!r}")
        return self._blocks[name]

    def _tested(self, indices: _Indices, code: str) -> TosaTensor:
        forms = [(self.tensors[i].type, math.prod(self.tensors[i].shape)) for i in indices]
        if forms != [("bool", 1)]:
            raise MalformedError(f"a {code} has no single boolean to test")
        return self.tensors[indices[0]]

    def _require_alike(self, own: _Indices, outer: _Indices, what: str) -> None:
        forms = (
            [(self.tensors[i].shape, self.tensors[i].type) for i in side] for side in (own, outer)
        )
        if next(forms) != next(forms):
            raise MalformedError(f"{what} are not those of its operator")


def _results_of(block: Table) -> list[str]:
    """The names of its outputs, or of what an IDENTITY copies to one."""
    identity = schema.OPERATORS.index("IDENTITY")
    copies = (each for each in block.tables(1) if each.number(0, "I") == identity)
    sources = {b: a for each in copies for a, b in zip(each.texts(3), each.texts(4), strict=False)}
    return [sources.get(name, name) for name in block.texts(OUTPUTS_SLOT)]


def _tensor(table: Table) -> TosaTensor:
    name, shape, code = table.text(0), table.numbers(1, "i"), table.number(2, "I")
    type = schema.TYPES[code] if code < len(schema.TYPES) else f"of type {code}"
    if "float" in type:
        raise _UnsuitableError(
            f"is a float model ({name!r} is {type}), and an Ethos-U computes in integers. "
            "Quantise it first, in ExecuTorch with EthosUQuantizer"
        )
    if type not in schema.HELD_AS:
        raise _UnsuitableError(f"has a tensor that TOSA 1.0 has no integer type for: {name!r}")
    if table.number(4, "?"):
        raise _UnsuitableError(
            f"keeps state in variable {name!r}, which is not supported. Pass the state as an "
            "input and an output"
        )
    if table.number(5, "?") or min(shape, default=1) < 1:
        raise _UnsuitableError(
            f"gives {name!r} the shape {list(shape[:MAX_RANK])}. Export it with fixed sizes"
        )
    if len(shape) > MAX_RANK or math.prod(shape) > MAX_ELEMENTS:
        raise _UnsuitableError(
            f"is too large: {name!r} has over {MAX_RANK} axes or {MAX_ELEMENTS:,} elements"
        )
    return TosaTensor(name, shape, type, table.data(3))


def _shape(table: Table) -> TosaTensor:
    return TosaTensor(table.text(0), (table.number(1, "I"),), "shape", table.data(2))


def _code_and_attributes(table: Table) -> tuple[str, dict[str, Any]]:
    number, attribute = table.number(0, "I"), table.table(2)
    code = schema.OPERATORS[number] if number < len(schema.OPERATORS) else f"OPERATOR_{number}"
    fields = schema.ATTRIBUTES.get(code)
    if fields is None:
        return code, {}
    if attribute is None:
        raise MalformedError(f"a {code} has no attributes")
    return code, {name: read(attribute, slot) for slot, (name, read) in enumerate(fields.items())}


def _producers_first(
    operators: Sequence[TosaOperator],
    inputs: Sequence[int],
    outputs: Sequence[int],
    tensors: Sequence[TosaTensor],
) -> list[TosaOperator]:
    """In the file's order as far as that allows. TOSA itself promises none."""
    given = -1
    origins: dict[int, int] = {}
    for position, written in enumerate([inputs, *(each.outputs for each in operators)], given):
        for index in written:
            if index in origins:
                raise MalformedError(f"{tensors[index].name!r} is defined twice")
            origins[index] = position
    for index in (*outputs, *(index for operator in operators for index in operator.inputs)):
        if index not in origins:
            raise MalformedError(f"nothing computes {tensors[index].name!r}")
    edges = [(origins[index], at) for at, each in enumerate(operators) for index in each.inputs]
    if all(producer < reader for producer, reader in edges):  # as every exporter writes them
        return list(operators)
    import networkx

    flow = networkx.DiGraph(edges)
    flow.add_nodes_from(range(len(operators)))
    try:
        return [
            operators[at] for at in networkx.lexicographical_topological_sort(flow) if at > given
        ]
    except networkx.NetworkXUnfeasible:
        raise MalformedError("an operator depends on its own result") from None
