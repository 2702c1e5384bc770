"""Reads a .te file into TVM tensors and constants, without ever importing it.

`syntax` parses it, `interpreter` runs it against `host`, and `trial` does all that
once in a child process first.
"""

import ast
import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvm import te

from cascader.errors import InputError
from cascader.files import StrPath, read_text
from cascader.frontends.te.constants import Constants, Inputs, read_npz
from cascader.frontends.te.graph import TEGraph, tensor_list
from cascader.frontends.te.host import TEHost
from cascader.frontends.te.interpreter import Interpreter
from cascader.frontends.te.limits import MOST_FILE_BYTES, Refusal
from cascader.frontends.te.shapes import InputShapes, RunAgain
from cascader.frontends.te.syntax import parse
from cascader.frontends.te.trial import OUT_OF_MEMORY, Reach, silenced, try_out
from cascader.matchers.stages import StageError, key_of, read_stages
from cascader.names import printable
from cascader.options import ReadOptions

_MOST_SHOWN = 300  # characters of a source line or of a cause


def read_te(path: StrPath, options: ReadOptions | None = None) -> tuple[TEGraph, Constants]:
    """The file's graph, and its constants by index in the graph's inputs."""
    options = options or ReadOptions()
    if options.integer_io:
        raise InputError(f"--integer-io is for .tflite files; edit the ends of {path} instead.")
    source = _Source(Path(path), read_text(path, MOST_FILE_BYTES))
    beside = source.path.with_suffix(".npz")
    npz = Path(options.constants) if options.constants else beside if beside.is_file() else None
    arrays = read_npz(npz) if npz else {}

    def trial(reach: Reach) -> None:
        _Execution(source, options, list(arrays), reach).result(check_stages=True)
        gc.collect()  # TVM can crash on freeing, too

    try:
        try_out(trial)
    except Refusal as refusal:
        raise source.error(str(refusal), refusal.line) from None
    with silenced():
        graph, constants = _Execution(source, options, list(arrays), lambda line: None).result()
    if npz:
        supplied, notes = _supplied(Inputs(graph.inputs), npz, arrays, bool(options.constants))
        return replace(graph, notes=notes), constants | supplied
    return graph, constants


def _supplied(
    inputs: Inputs, path: Path, arrays: dict[str, Any], is_named: bool
) -> tuple[Constants, tuple[str, ...]]:
    """An .npz that the user named must fit. One found beside the file may be out of date."""
    supplied: Constants = {}
    unfit = []
    for key, values in arrays.items():
        try:
            supplied |= inputs.constants({key: values})
        except InputError as error:
            if is_named:
                raise InputError(f"{path}: {error}") from None
            unfit.append(str(error).rstrip("."))
    notes = [] if is_named else [f"Values of constants come from {path.name}, beside the model."]
    if unfit:
        notes.append(f"{len(unfit)} of the arrays in {path.name} are left out; first, {unfit[0]}.")
    return supplied, tuple(notes)


class _Source:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text

    def error(self, cause: str, line: int | None, callers: Sequence[int] = ()) -> InputError:
        lines = self.text.split("\n")
        if not line or line > len(lines):
            return InputError(f"{self.path}: {_shown(cause)}")
        message = [f"{self.path}:{line}: {_shown(cause)}", f"    {_shown(lines[line - 1])}"]
        if outermost := next((caller for caller in callers if caller != line), None):
            message += [f"called from line {outermost}:", f"    {_shown(lines[outermost - 1])}"]
        return InputError("\n".join(message))


def _shown(text: str) -> str:
    text = text.strip().replace("\t", " ").replace("\n", " ")
    text = text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}..."
    return printable(text)


class _Execution:
    """Runs the file until its shapes are settled, and says where anything went wrong."""

    def __init__(
        self, source: _Source, options: ReadOptions, supplied: list[str], reach: Reach
    ) -> None:
        self.source, self.supplied, self.reach = source, supplied, reach
        self.shapes = InputShapes(options.input_shapes)
        self.host = TEHost(self.shapes, reach)
        self.interpreter = Interpreter(self.host)

    def result(self, *, check_stages: bool = False) -> tuple[TEGraph, Constants]:
        try:
            graph, constants = self._settled(parse(self.source.text))
            if check_stages:
                read_stages(graph.inputs, graph.outputs)
        except Exception as error:
            line = error.line if isinstance(error, Refusal) else None
            if isinstance(error, StageError):
                line = self.host.lines.get(key_of(error.tensor))
            line = self.host.line if line is None else line
            raise self.source.error(_cause(error), line, self.interpreter.calls) from None
        return graph, constants

    def _settled(self, tree: ast.Module) -> tuple[TEGraph, Constants]:
        while True:
            try:
                return self._collect(tree, self.interpreter.run(tree))
            except RunAgain:
                steps = self.interpreter.steps
                self.shapes.start()
                self.host = TEHost(self.shapes, self.reach)
                self.interpreter = Interpreter(self.host)
                self.interpreter.steps = steps

    def _collect(self, tree: ast.Module, names: dict[str, Any]) -> tuple[TEGraph, Constants]:
        last_assigned = _last_assignments(tree)

        def named(name: str, default: Any) -> Any:
            self.host.reach(last_assigned.get(name, 0))
            return names.get(name, default)

        if "outputs" not in names:
            raise Refusal("the file sets no `outputs`. End it with: outputs = [result]", 0)
        outputs = tensor_list(named("outputs", None), "outputs")
        for tensor in outputs:
            self.host.record(tensor)
        inputs = tensor_list(named("inputs", self.host.placeholders), "inputs")
        graph = TEGraph(inputs, outputs, written=[op.output(n) for op, n in self.host.lines])
        given = named("constants", {})
        if not isinstance(given, dict):
            raise Refusal("`constants` is a dict from an input's name or index to its values")
        constants = Inputs(graph.inputs).constants(given)
        self.shapes.finish(self._data_inputs(graph, constants))
        return graph, constants

    def _data_inputs(self, graph: TEGraph, constants: Constants) -> list[te.Tensor]:
        return [
            tensor
            for index, tensor in enumerate(graph.inputs)
            if index not in constants and not {str(index), tensor.name} & {*self.supplied}
        ]


def _last_assignments(tree: ast.Module) -> dict[str, int]:
    """The last line on which each name is assigned."""
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return dict(sorted((node.id, node.lineno) for node in names if isinstance(node.ctx, ast.Store)))


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError) or "bad_alloc" in str(error):
        return OUT_OF_MEMORY
    if isinstance(error, RecursionError):
        return "calls or values are nested too deeply"
    if isinstance(error, Refusal | InputError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
