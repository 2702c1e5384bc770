"""Chooses the front end for a model."""

from os import PathLike
from pathlib import Path
from pkgutil import resolve_name

from cascader.device.description import Device
from cascader.errors import InputError
from cascader.files import StrPath, read_bytes
from cascader.frontends.foreign_files import describe_foreign
from cascader.frontends.front_end import FrontEnd
from cascader.frontends.tflite.model import MAX_FILE_BYTES
from cascader.graph.cascader_graph import CascaderGraph
from cascader.options import ReadOptions

# By suffix: a flatbuffer's identifier, and the class. Only the one in use is imported, since
# importing TVM takes longer than planning a whole .tflite file.
_FORMATS = {
    ".te": (None, "cascader.frontends.te.front_end:TeFrontEnd"),
    ".tflite": (b"TFL3", "cascader.frontends.tflite.front_end:TfliteFrontEnd"),
    ".tosa": (b"TOSA", "cascader.frontends.tosa.front_end:TosaFrontEnd"),
}


def format_of(path: StrPath) -> str:
    """The format's usual suffix. A file with an unusual one is judged by its contents."""
    if (suffix := Path(path).suffix.lower()) in _FORMATS:
        return suffix
    data = read_bytes(path, MAX_FILE_BYTES)
    for usual, (identifier, _) in _FORMATS.items():
        if data[4:8] == identifier:
            return usual
    raise InputError(f"{path} is {describe_foreign(data, suffix)}.")


def front_end_of(model: object, device: Device, options: ReadOptions) -> FrontEnd:
    """`model` is a path, a CascaderGraph or a graph of TE tensors."""
    if isinstance(model, CascaderGraph):
        if options.is_cut:
            raise InputError("A CascaderGraph has no layers to cut. Make one with other ends.")
        return FrontEnd(model, device, options)
    suffix = format_of(model) if isinstance(model, str | PathLike) else ".te"
    kind: type[FrontEnd] = resolve_name(_FORMATS[suffix][1])
    return kind(model, device, options)


def load_graph(model: object, device: Device, options: ReadOptions) -> CascaderGraph:
    return front_end_of(model, device, options).graph
