"""Generated C, read back as a program, so that it is verified and inspected as it was written.

The arrays and tables are read, however they have been formatted since. The functions are taken as
generated.
"""

import re
from itertools import starmap

from cascader.containers.c.actions import Action, Verb
from cascader.containers.c.firmware import Firmware
from cascader.containers.c.functions import CpuFunction
from cascader.containers.c.replayable import compiled_model_of
from cascader.containers.c.routine import Routine
from cascader.containers.c.source import BANNER
from cascader.containers.c.terminals import Terminal
from cascader.containers.compiled import (
    PROVEN_DESCRIPTION,
    CompiledModel,
)
from cascader.errors import InputError
from cascader.files import generated_mark


def recognises(data: bytes) -> bool:
    start = generated_mark(data)
    return start is not None and _words(data[start : start + 2 * len(BANNER)]).startswith(
        _words(BANNER.encode())
    )


def parse(data: bytes, name: str = "") -> CompiledModel:
    """Of a module with several models, the one called `name`."""
    text = _words(data[generated_mark(data) :])
    is_proven = _words(PROVEN_DESCRIPTION.encode()) in text
    return compiled_model_of(_firmware(text, name), data, is_proven)


def interruptions(data: bytes) -> dict[str, set[int]]:
    """An application's models by urgency, named in capitals, and which ones each may interrupt."""
    text = _words(data[generated_mark(data) :])
    module = re.search(r"#if(\w+)_ARENA_BYTES!=", text)
    guard = rf"#if{module[1] if module else ''}_(\w+)_PRIORITY!=\d+\|\|\w+_INTERRUPTS!=(\d{{1,9}})"
    masks = {name: int(mask) for name, mask in re.findall(guard, text)}
    return {name: {n for n in range(len(masks)) if mask >> n & 1} for name, mask in masks.items()}


def _words(data: bytes) -> str:
    """With no spaces, and none of what a formatter adds when it breaks a line.

    A shape in a comment would run together, so a space between two digits becomes a comma.
    """
    joined = re.sub(rb"\\\r?\n|\n\s*\*(?!/)", b" ", data)
    return b"".join(re.sub(rb"(?<=\d)\s+(?=\d)", b",", joined).split()).decode("latin-1")


def _firmware(text: str, model: str) -> Firmware:
    """With the one routine."""
    [(module, *sizes)] = re.findall(r"#if(\w+)_ARENA_BYTES!=(\d+)\W+\w+!=(\d+)\W+\w+!=(\d+)", text)
    arena, kept, fast = map(int, sizes)
    prefixes = re.findall(rf"(?i)_action({module}\w*)_at_run\[", text)
    prefix = prefixes[0][: len(module)] + (f"_{model}" if model else "")
    if prefix not in prefixes:
        raise InputError("it holds the models of an application: give its .toml file as the model")

    def body(name: str) -> str:
        [start] = (m.end() for m in re.finditer(rf"(?:_t|_action){name}\[\d*\]\w*=\{{", text))
        return text[start : text.index("};", start)]

    def array(name: str) -> bytes:
        return bytes.fromhex(body(name).replace("0x", "").replace(",", ""))

    def terminals(table: str, title: str) -> tuple[Terminal, ...]:
        if f"_t{prefix}_{table}[" not in text:
            return ()
        rows = re.findall(r"(\w+),?/\*(\w+)\[([\d,]*)\](\d*)", body(f"{prefix}_{table}"))
        return tuple(
            Terminal(
                f"{title} {index}",
                tuple(map(int, re.findall(r"\d+", shape))),
                dtype,
                int(offset) if offset.isdigit() else None,
                source=int(source) if source else None,
            )
            for index, (offset, dtype, shape, source) in enumerate(rows)
        )

    def actions(name: str) -> tuple[Action, ...]:
        *rows, _done = re.findall(r"_([A-Z]+),(\d+),(\d+),(\d+)\}", body(f"{prefix}_{name}"))
        return tuple(Action(Verb[verb], *map(int, numbers)) for verb, *numbers in rows)

    def number(name: str) -> int | None:
        found = re.search(rf"#define{name.upper()}(\d+)", text)
        return int(found[1]) if found else None

    def function(op: str, number: str) -> CpuFunction:
        reads, writes = (
            terminals(f"{table}_{op}_{number}", f"{op} {number}: {title}")
            for table, title in (("reads", "input"), ("writes", "output"))
        )
        return CpuFunction(int(number), op, "", reads, writes)

    routine = Routine(
        array(f"{prefix}_commands"),
        number(f"{prefix}_commands_offset"),
        *(terminals("inputs", "input"), terminals("outputs", "output")),
        *(actions("at_init"), actions("at_run")),
        tuple(starmap(function, re.findall(rf"case\d+:return{prefix}_(\w+)_(\d+)\(", text))),
        array(f"{prefix}_data") if f"_t{prefix}_data[" in text else b"",
    )
    fast_offset = number(f"{module}_fast_offset") or arena - fast
    constants = array(f"{prefix[: len(module)]}_constants")
    return Firmware(constants, arena, kept, fast, fast_offset, (routine,))
