"""Reads a .tflite file as a Network, without TVM.

Shapes are worked out from the inputs on, as LiteRT does. That settles dynamic axes, allows another
input shape, and means that no later stage meets a layer whose tensors contradict each other.
"""

from collections import Counter

from msgspec.structs import replace

from cascader.errors import InputError
from cascader.files import StrPath
from cascader.frontends.tflite import arithmetic, structural
from cascader.frontends.tflite.constants import evaluate
from cascader.frontends.tflite.inputs import settle_input_shapes
from cascader.frontends.tflite.model import OperatorRecord, TfliteModel, TooLargeError, read_model
from cascader.frontends.tflite.node import Node, OpaqueError, Reading, require
from cascader.frontends.tflite.opaque import read_opaque
from cascader.frontends.tflite.tensors import Tensors, element_type
from cascader.frontends.tflite.variables import ResourceVariables
from cascader.graph.ends import cut
from cascader.graph.layer import Layer, Network
from cascader.graph.tensor import Tensor
from cascader.legalize.rewrites.folding import Array, fold, make_constant
from cascader.legalize.rewrites.interface import with_integer_ends
from cascader.operators.geometry import InconsistentError
from cascader.operators.layers import Opaque
from cascader.operators.tflite_names import op_of
from cascader.options import ReadOptions

_READERS = arithmetic.READERS | structural.READERS
_FOLDING_ALLOWANCE_BYTES = 2**28
_CALLERS = ("WHILE", "IF")


def read_tflite(path: StrPath, options: ReadOptions) -> Network:
    """Every `source` is an index into the tensors or operators of `TfliteModel.whole`."""
    return _read(path, options)[0]


def read_resized(path: StrPath, options: ReadOptions) -> Network | None:
    """The file's own operators at the input shapes of `options`, if it gives any."""
    shapes = options.input_shapes
    return read_tflite(path, ReadOptions(input_shapes=shapes)) if shapes else None


def folded_constants(path: StrPath, options: ReadOptions) -> dict[int, Array]:
    """The values of the tensors that operators compute from constants alone, by index."""
    return _read(path, options)[1].folded


def _read(path: StrPath, options: ReadOptions) -> tuple[Network, "_NetworkReader"]:
    model = read_model(path)
    if model.is_compiled:
        raise InputError(
            f"{path} is already compiled for an Ethos-U, by Vela or Cascader. Give the original "
            "model, or look at this one with `cascader inspect`."
        )
    if options.constants:
        raise InputError(f"--constants is for .te files; {path} holds its own constants.")
    reader = _NetworkReader(model)
    try:
        return reader.read(options), reader
    except TooLargeError as error:
        raise InputError(f"{path} is too large: {error}.") from None
    except InconsistentError as error:
        fault = f"in {reader.place}, {error}"
        if reader.resized:
            raise InputError(f"{path} cannot take that input shape: {fault}.") from None
        raise InputError(f"{path} is corrupt: {fault}. Copy or export it again.") from None


class _NetworkReader:
    def __init__(self, model: TfliteModel) -> None:
        self.place = "the model's inputs"  # what is being read, for messages
        self.resized = False
        self.folded: dict[int, Array] = {}
        self._model = model
        self._main = model.whole
        self._tensors = Tensors(self._main)
        self._names: Counter[str] = Counter()
        self._adapted: list[str] = []
        self._remarks: list[str] = []
        self._variables = ResourceVariables(model)
        self._folded_bytes = 0

    def read(self, options: ReadOptions) -> Network:
        main = self._main
        indices = list(dict.fromkeys(main.inputs))
        records = [main.tensors[index] for index in indices]
        shapes = settle_input_shapes(records, options.input_shapes)
        self.resized = shapes != [record.shape for record in records]
        inputs = tuple(map(self._tensors.define, indices, shapes))
        layers = self._read_subgraph(0)
        self.place = "the model's outputs"
        require(main.outputs, "the list is empty")
        outputs = tuple(map(self._tensors.use, main.outputs))
        network = Network(tuple(layers), inputs, outputs, tuple(self._notes()))
        network = cut(network, options)
        return with_integer_ends(network) if options.integer_io else network

    def _read_subgraph(self, number: int) -> list[Layer]:
        """Layers of the others bear their subgraph's name, and so take none of the first's."""
        scope = f"{self._model.subgraphs[number].name or number}/" if number else ""
        layers = []
        for index in self._model.operator_numbers(number):
            record = self._main.operators[index]
            self.place = f"operator {index} ({record.custom_code or record.code})"
            if layer := self._read_operator(index, record, scope):
                layers.append(self._entered(layer, record) if record.code in _CALLERS else layer)
        return layers

    def _entered(self, layer: Layer, record: OperatorRecord) -> Layer:
        """With the layers of its subgraphs, or else with the reason why it has none."""
        from cascader.frontends.tflite.junctions import Unfolder
        from cascader.frontends.tflite.subgraphs import obstacle_to_entering

        obstacle = "--input-shape resizes only the first subgraph" if self.resized else None
        if not (obstacle := obstacle or obstacle_to_entering(self._model, record)):
            unfolder = Unfolder(self._model, self._tensors, self._read_subgraph)
            try:
                layer = replace(layer, unfolded=unfolder.unfolded(layer))
                self._record_folded(*unfolder.constants)
            except InconsistentError as error:
                obstacle = f"its subgraphs have no fixed sizes ({error})"
        reason = f"it runs whole, since {obstacle}"
        return replace(layer, operator=Opaque(reason)) if obstacle else layer

    def _read_operator(self, index: int, record: OperatorRecord, scope: str) -> Layer | None:
        node = self._node(record)
        # An output of the model must be written on every inference.
        foldable = self._folded_bytes < _FOLDING_ALLOWANCE_BYTES and not any(
            map(self._tensors.is_output, record.outputs)
        )
        if foldable and self._evaluate(node, record):
            return None
        reading = self._describe(node, record)
        require(len(reading.shapes) == len(record.outputs), "it has the wrong number of outputs")
        outputs = tuple(map(self._tensors.define, record.outputs, reading.shapes))
        op = op_of(record.code)
        name = self._unique(scope + (outputs[0].name if outputs else op))
        inputs, outputs = self._variables.attach(node, reading.operands, outputs)
        layer = Layer(name, op, reading.operator, inputs, outputs, index, reading.inexact)
        if reading.adapted:
            self._adapted.append(record.code)
        if reading.note:
            self._remarks.append(reading.note)
        if foldable and fold(layer):
            self._record_folded(*outputs)
            return None
        return layer

    def _node(self, record: OperatorRecord) -> Node:
        records = self._main.tensors
        inputs = tuple(None if index < 0 else self._tensors.use(index) for index in record.inputs)
        stated = tuple(() if index < 0 else records[index].shape for index in record.inputs)
        changed = any(t and t.shape != shape for t, shape in zip(inputs, stated, strict=True))
        return Node(
            record.code,
            record.options,
            inputs,
            stated,
            tuple(records[index].shape for index in record.outputs),
            tuple(None if i < 0 else records[i].quantization for i in record.intermediates),
            resized=self.resized and changed,
        )

    def _evaluate(self, node: Node, record: OperatorRecord) -> bool:
        if len(record.outputs) != 1:
            return False
        result = self._main.tensors[record.outputs[0]]
        values = evaluate(node, element_type(result), result.quantization)
        if values is not None:
            tensor = self._tensors.define(record.outputs[0], values.shape)
            make_constant(tensor, values)
            self._record_folded(tensor)
        return values is not None

    def _record_folded(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._folded_bytes += tensor.size
            if tensor.source is not None and tensor.values is not None:
                self.folded[tensor.source] = tensor.values

    def _describe(self, node: Node, record: OperatorRecord) -> Reading:
        if record.code == "CUSTOM":
            return read_opaque(node, f"{record.custom_code} is a custom operator")
        if record.code not in _READERS:
            return read_opaque(node)
        require(record.outputs, "it has no output")
        if any(self._main.tensors[index].is_sparse for index in record.inputs if index >= 0):
            return read_opaque(node, "its weights are stored sparsely; the NPU needs them dense")
        try:
            return _READERS[record.code](node)
        except OpaqueError as reason:
            return read_opaque(node, str(reason))

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        count = self._names[name]
        return name if count == 1 else self._unique(f"{name} ({count})")

    def _other_subgraphs(self) -> list[str]:
        """The names of those that no WHILE or IF runs, and that do more than start variables."""
        codes = (*_CALLERS, *["CALL_ONCE"] * self._variables.has_plain_initialiser)
        callers = (each for each in self._main.operators if each.code in codes)
        called = {0, *(index for each in callers for index in each.options.values())}
        graphs = enumerate(self._model.subgraphs)
        return [graph.name or f"number {n}" for n, graph in graphs if n not in called]

    def _notes(self) -> list[str]:
        notes = list(dict.fromkeys(self._remarks))
        if others := self._other_subgraphs():
            notes.append(
                f"{len(others)} of its {len(self._model.subgraphs)} subgraphs are left to the CPU,"
                f" and their cycles are not counted: {', '.join(others[:8])}"
                f"{', ...' if others[8:] else ''}."
            )
        if self._adapted:
            kinds = ", ".join(f"{n} {code}" for code, n in Counter(self._adapted).items())
            notes.append(
                f"The file fixes sizes in {kinds}; they were adapted to the new input shape. "
                "Export the model at that shape to deploy it."
            )
        return notes
