"""Tables that fit are padded by our own code. They must look as Rich would have made them."""

import io

import pytest
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cascader.report import tables

ROWS = [
    ("入力", "1,024", Text("saves a little", "green"), ""),
    ("a much longer name", "7", "needs all of its output at once", "x"),
]


def characters(headers, rows, columns):
    """All but the spaces, each with its place and its style."""
    console = Console(file=io.StringIO(), width=columns)
    lines = console.render_lines(tables.indented(tables.table(headers, rows)))
    styled = (((char, part.style or None) for part in line for char in part.text) for line in lines)
    return [[(at, *each) for at, each in enumerate(line) if each[0] != " "] for line in styled]


@pytest.mark.parametrize("columns", [30, 64, 65, 66, 120])
@pytest.mark.parametrize("rows", [ROWS, []])
@pytest.mark.parametrize("headers", [("Name", ">Bytes", "~Why", "More"), ("", ">", "~", "")])
def test_a_table_looks_as_richs_own(headers, rows, columns, monkeypatch):
    ours = characters(headers, rows, columns)
    monkeypatch.setattr(tables, "_Table", Table)
    assert ours == characters(headers, rows, columns)
