"""Writes a .tflite model as a .te file on the builders, with its constants in an .npz file."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cascader.commands.converting.calls import LayerWriter
from cascader.commands.converting.script import comment
from cascader.files import StrPath, seal_of
from cascader.frontends.tflite.file import read_tflite
from cascader.options import ReadOptions

_HEADER = """\
# Its constants are in the .npz file of the same name. Change a layer and plan again: an array that
# no longer fits is left out, and those weights are planned at the assumed compression.
from tvm import {modules}

from cascader.builders import Model

net = Model()
"""


class Converted(NamedTuple):
    text: str
    npz: bytes
    layers: int
    notes: tuple[str, ...]


def convert_model(path: StrPath, options: ReadOptions | None = None) -> Converted:
    network = read_tflite(path, options or ReadOptions())
    writer = LayerWriter()
    body = writer.write(network)
    modules = "te, topi" if writer.uses_topi else "te"
    rest = _HEADER.format(modules=modules) + body
    source = comment(Path(path).name)
    text = f"# {source}, converted by `cascader convert` {seal_of(rest.encode())}\n{rest}"
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **writer.arrays)
    return Converted(text, archive.getvalue(), len(network.layers), network.notes)
