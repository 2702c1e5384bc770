"""Plans to and from JSON."""

from typing import Any

import msgspec

from cascader.errors import InputError
from cascader.files import StrPath, read_text
from cascader.program.graph_record import GraphRecord
from cascader.program.plan_file import FORMAT, VERSION, Plan
from cascader.program.well_formed import first_flaw

MAX_FILE_BYTES = 256 << 20


class _Header(msgspec.Struct):
    format: object = None
    version: object = None


def encode_plan(plan: Plan) -> bytes:
    """JSON with a line for each key and for each entry of a list, so that plans diff well."""
    return _in_lines(plan, b"") + b"\n"


def _in_lines(entry: msgspec.Struct, indent: bytes) -> bytes:
    encode, lines = msgspec.json.Encoder().encode, []
    inner = b"\n " + indent
    for key, value in msgspec.structs.asdict(entry).items():
        if isinstance(value, GraphRecord):
            text = _in_lines(value, indent + b" ")
        elif isinstance(value, tuple) and value:
            text = b"[" + b",".join(inner + b" " + encode(item) for item in value) + inner + b"]"
        else:
            text = encode(value)
        lines.append(inner + encode(key) + b": " + text)
    return b"{" + b",".join(lines) + b"\n" + indent + b"}"


def read_plan(path: StrPath) -> Plan:
    return decode_plan(read_text(path, MAX_FILE_BYTES), str(path))


def decode_plan(text: str | bytes, name: str = "The plan") -> Plan:
    """A plan whose every id names something and whose sizes are sane. It may still be wrong.

    One of an earlier version is read as it is. `migrations` completes it, given its model.
    """
    remedy = "Write it again with `cascader plan MODEL --json FILE`."
    try:
        _check_header(msgspec.json.decode(text, type=_Header), name)
        plan = msgspec.json.decode(text, type=Plan)
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is not a valid plan: {error}. {remedy}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{name} is cut short or is not JSON: {error}. {remedy}") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply to be a plan. {remedy}") from None
    if flaw := first_flaw(plan):
        raise InputError(f"{name} is not a valid plan: {flaw}. {remedy}")
    if (plan.graph is None) != (plan.version < VERSION):
        raise InputError(f"{name} is not a valid plan: its version and its keys differ. {remedy}")
    return plan


def _check_header(header: _Header, name: str) -> None:
    if header.format != FORMAT:
        raise InputError(f'{name} is not a plan: it lacks "format": "{FORMAT}".')
    if isinstance(header.version, int) and not 1 <= header.version <= VERSION:
        remedy = "Upgrade Cascader." if header.version > VERSION else "Plan the model again."
        raise InputError(
            f"{name} has format version {header.version}, and this Cascader reads versions "
            f"1 to {VERSION}. {remedy}"
        )


def plan_schema() -> dict[str, Any]:
    """The JSON Schema of the plan file."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Plan)}
