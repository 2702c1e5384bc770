"""The rows of a sweep, for the terminal and for other programs."""

import csv
import io
from collections.abc import Sequence

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from cascader.commands.sweeping import Row, Status
from cascader.device.catalogue import is_toml
from cascader.names import printable
from cascader.report.applications.facts import load
from cascader.report.tables import Cell, prose, section, table
from cascader.report.wording import duration, size

_FORMULA_STARTS = ("=", "+", "-", "@")


def sweep_tables(rows: Sequence[Row]) -> Group:
    """A table for each model."""
    models: dict[str, list[Row]] = {}
    for row in rows:
        models.setdefault(row.model, []).append(row)
    sections = []
    for model, own in models.items():
        planned = [_cells(row) for row in own if row.status is not Status.ERROR]
        time = ">NPU load" if is_toml(model) else ">Latency"
        headers = ("Device", ">Budget", ">SRAM", ">Flash", time, "~Result")
        content: list[RenderableType] = [table(headers, planned)] if planned else []
        content += _remarks(own)
        sections.append(section(model, *content, *_errors(own, name_devices=bool(planned))))
    return Group(*sections)


def _cells(row: Row) -> list[Cell]:
    sizes = (row.sram_limit_bytes, row.total_sram_bytes, row.flash_bytes)
    result = Text(row.status, "green" if row.status is Status.OK else "yellow")
    return [
        f"{row.board} ({row.device})" if row.board else row.device,
        *("none" if each is None else size(each) for each in sizes),
        _time(row),
        Text("ok, smallest", "bold green") if row.smallest else result,
    ]


def _time(row: Row) -> str:
    if row.latency_seconds is not None:
        return duration(row.latency_seconds)
    return "none" if row.npu_load is None else load(row.npu_load)


def _remarks(rows: Sequence[Row]) -> list[Text]:
    obstacles = (
        row.message for row in rows if row.status is Status.WILL_NOT_RUN or _is_refusal(row)
    )
    notes = dict.fromkeys([*obstacles, *(row.warnings for row in rows)])
    return [prose(note, "yellow") for note in notes if note]


def _is_refusal(row: Row) -> bool:
    """Of an application, whose row has no figures to say how far off it is."""
    return row.status is not Status.ERROR and row.sram_bytes is None


def _errors(rows: Sequence[Row], name_devices: bool) -> list[Text]:
    failed = (row for row in rows if row.status is Status.ERROR)
    errors = dict.fromkeys(
        f"Error{f' on {r.board or r.device}' * name_devices}: {r.message}" for r in failed
    )
    return [prose(line, "red") for error in errors for line in error.split("\n")]


def sweep_json(rows: Sequence[Row]) -> bytes:
    readable = [
        msgspec.structs.replace(
            r,
            model=_encodable(r.model),
            message=_encodable(r.message),
            warnings=_encodable(r.warnings),
        )
        for r in rows
    ]
    return msgspec.json.format(msgspec.json.encode(readable)) + b"\n"


def _encodable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def sweep_csv(rows: Sequence[Row]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(Row.__struct_fields__)
    writer.writerows(map(inert, msgspec.structs.astuple(row)) for row in rows)
    return text.getvalue()


def inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
