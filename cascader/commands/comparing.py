"""Runs Vela with our device's settings, and times its program with our cycle model.

Two cycle figures can be compared only when one model counted both, so each result holds Vela's
own estimate and ours for the same commands.
"""

import csv
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from cascader.commands.inspecting import inspect_compiled
from cascader.commands.planning import Planner, unproven_note
from cascader.containers.formats import parse_compiled
from cascader.containers.tflite.compiled_file import NPU_OPERATOR
from cascader.device.description import Bus, Device
from cascader.errors import CascaderError, InputError, LimitError
from cascader.files import StrPath
from cascader.frontends.loader import format_of, front_end_of
from cascader.graph.part import CpuPart
from cascader.legalize.rewrites.interface import INTEGER_IO_NOTE
from cascader.operators.flow import INNER_JUNCTION_OPS
from cascader.options import ReadOptions, SearchOptions
from cascader.program.paths import has_loops
from cascader.program.plan_file import FrontierPoint, Point
from cascader.search.solver import UNLIMITED

Objective = Literal["size", "performance"]
TIMEOUT_SECONDS = 300.0
OTHER_VELA = "CASCADER_VELA"  # a variable that names the `vela` of another environment
# -P keeps the working folder off the import path, as it is for the `vela` command.
VELA = [sys.executable, "-P", "-m", "ethosu.vela"]
_QUOTED_LINES = 4


class VelaError(CascaderError):
    """Vela failed, hung, or left the whole model to the CPU."""


class VelaRun(Struct, frozen=True, kw_only=True):
    """How to run Vela, apart from the device."""

    sram_bytes: int | None = None  # its budget for Performance; None: the device's, if it has one
    separate_io_regions: bool = False
    executable: str | None = None  # None: that of `OTHER_VELA`, or of this environment
    timeout_seconds: float = TIMEOUT_SECONDS


class VelaOutput(NamedTuple):
    data: bytes  # the compiled .tflite
    sram_bytes: int
    cycles: int
    seconds: float  # of wall time, for the whole process


class VelaResult(Struct, frozen=True, omit_defaults=True):
    sram_bytes: int
    cycles: int  # Vela's estimate
    recosted_cycles: int  # ours, for its program
    flash_bytes: int
    cpu_operators: int
    seconds: float = 0.0  # a Comparison leaves it out, so that it is the same on every run
    has_loop: bool = False  # in its commands


class Comparison(Struct, frozen=True, kw_only=True):
    format: Literal["cascader-comparison"] = "cascader-comparison"
    version: int = 1
    model: str
    device: Device
    vela: dict[Objective, VelaResult]
    frontier: tuple[FrontierPoint, ...]
    in_equal_sram: dict[Objective, Point | None]  # our fastest plan within Vela's SRAM
    cpu_operators: int  # of our plans
    notes: tuple[str, ...]


_DEFAULT_RUN, _DEFAULT_SEARCH, _AS_WRITTEN = VelaRun(), SearchOptions(), ReadOptions()


def compare(
    model: StrPath,
    device: Device,
    search: SearchOptions = _DEFAULT_SEARCH,
    run: VelaRun = _DEFAULT_RUN,
    *,
    ends: ReadOptions = _AS_WRITTEN,
) -> Comparison:
    """Raises VelaError if Vela gives no result. Vela gets the same cut, but with its float ends."""
    if format_of(model) == ".te":
        raise InputError(f"Vela cannot read {model}. Give a .tflite, or use `cascader plan`.")
    planner = Planner(model, device, ends, search)
    run = replace(run, separate_io_regions=search.separate_io_regions)
    with TemporaryDirectory(prefix="cascader-cut-") as folder:
        given = Path(folder, f"cut{format_of(model)}") if ends.is_cut else Path(model)
        if ends.is_cut:
            given.write_bytes(front_end_of(model, device, ends).cut_file())
        vela = {
            objective: replace(run_vela(given, device, objective, run), seconds=0.0)
            for objective in get_args(Objective)
        }
    parts = planner.graph.part_order
    cpu_operators = sum(isinstance(p, CpuPart) and p.op not in INNER_JUNCTION_OPS for p in parts)
    return Comparison(
        model=Path(model).name,
        device=device,
        vela=vela,
        frontier=_frontier(planner),
        in_equal_sram={name: _within(planner, each.sram_bytes) for name, each in vela.items()},
        cpu_operators=cpu_operators,
        notes=(
            *_about_unproven(planner, [each.sram_bytes for each in vela.values()]),
            *_about_ends(planner.graph.notes),
            *_about_generated_c(search),
            *_about_flow({part.op for part in parts}, vela["performance"]),
            *_caveats(device, cpu_operators, vela["performance"].cpu_operators),
        ),
    )


def _frontier(planner: Planner) -> tuple[FrontierPoint, ...]:
    """As `plan` lists it: the fastest plan has had a longer search than the points."""
    fastest, points = planner.choose(UNLIMITED).point, planner.frontier
    if fastest.cycles + fastest.cpu_cycles >= points[-1].cycles + points[-1].cpu_cycles:
        return points
    return (*(point for point in points if point.sram_bytes < fastest.sram_bytes), fastest)


def _within(planner: Planner, sram_bytes: int) -> Point | None:
    try:
        summary = planner.choose(sram_bytes).summary
    except LimitError:
        return None
    return Point(summary.sram_bytes, summary.cycles)


def _about_unproven(planner: Planner, budgets: Iterable[int]) -> list[str]:
    """Of every plan whose figures are shown."""
    if not planner.search.allow_unproven:
        return []
    sizes = [point.sram_bytes for point in planner.frontier]
    plans = (planner.choose(size) for size in (*sizes, *budgets) if size >= sizes[0])
    used = dict.fromkeys(combination for plan in plans for combination in plan.unproven)
    return [unproven_note(used)] if used else []


def _about_generated_c(search: SearchOptions) -> list[str]:
    if not search.flags_for_c:
        return []
    return [
        f"This is not like for like: Vela has no {' or '.join(search.flags_for_c)}, which changes"
        " what the firmware must do. Our cycles leave out the calls of the driver."
    ]


def _about_flow(ops: set[str], velas: VelaResult) -> Iterator[str]:
    if velas.has_loop:
        ours = "and so do ours" if "while_loop" in ops else "but ours count all: we unroll it"
        yield f"Vela's cycles count one round of a loop, {ours}."
    elif ops & INNER_JUNCTION_OPS and "while_loop" not in ops:
        yield (
            "Both count each subgraph once. Vela's often lie over what their callers hold, which"
            " saves SRAM and gives wrong results: `cascader verify` its file."
        )


def _about_ends(notes: Iterable[str]) -> list[str]:
    own = [note for note in notes if note.startswith(INTEGER_IO_NOTE)]
    return own and [*own, "Vela has no such option: its figures include the floating-point ends."]


def _caveats(device: Device, ours_on_cpu: int, velas_on_cpu: int) -> Iterator[str]:
    if ours_on_cpu or velas_on_cpu:
        yield (
            f"Operators left to the CPU are in no figure of cycles: {ours_on_cpu} of ours and"
            f" {velas_on_cpu} of Vela's."
        )
    # Vela goes by the system config's name, not by the NPU.
    assumed_bytes = 8 if _system_name(device).startswith("Ethos_U55") else 16
    if assumed_bytes != device.npu.port_bytes:
        yield (
            f"From the name {device.system_config}, Vela takes the NPU's ports to be"
            f" {assumed_bytes} bytes wide. They are {device.npu.port_bytes}, so its own estimate"
            " is off. Only names that start with Ethos_U55 give it 8."
        )


def run_vela(
    model: StrPath, device: Device, objective: Objective, run: VelaRun = _DEFAULT_RUN
) -> VelaResult:
    return recost(compile_with_vela(model, device, objective, run), device)


def recost(output: VelaOutput, device: Device) -> VelaResult:
    if NPU_OPERATOR.encode() not in output.data:
        raise VelaError("Vela runs none of this model on the NPU, so there is nothing to compare.")
    try:
        compiled = parse_compiled(output.data, "Vela's output")
    except InputError as error:
        raise VelaError(f"{error}.") from error
    found = inspect_compiled(compiled, device)
    return VelaResult(
        output.sram_bytes,
        output.cycles,
        found.summary.cycles,
        found.summary.flash_bytes,
        len(found.cpu_operators),
        output.seconds,
        has_loops(compiled.program),
    )


def compile_with_vela(
    model: StrPath, device: Device, objective: Objective, run: VelaRun = _DEFAULT_RUN
) -> VelaOutput:
    with TemporaryDirectory(prefix="cascader-vela-") as name:
        folder = Path(name)
        (folder / "system.ini").write_text(vela_settings(device), encoding="ascii")
        arguments = [
            str(Path(model).absolute()),
            f"--accelerator-config=ethos-{device.npu.family}-{device.npu.macs_per_cycle}",
            f"--config={folder / 'system.ini'}",
            f"--system-config={_system_name(device)}",
            "--memory-mode=Mode",
            f"--optimise={objective.capitalize()}",
            f"--output-dir={folder}",
        ]
        budget = device.sram_bytes if run.sram_bytes is None else run.sram_bytes
        if budget is not None:
            arguments.append(f"--arena-cache-size={budget}")
        if run.separate_io_regions:
            arguments += ["--separate-io-regions", "--cop-format=COP2"]
        began = time.perf_counter()
        _execute(arguments, run)
        return _collect(folder, time.perf_counter() - began)


def vela_command(executable: str | None = None) -> list[str]:
    named = executable or os.environ.get(OTHER_VELA)
    return [named] if named else VELA


def _execute(arguments: list[str], run: VelaRun) -> None:
    program = vela_command(run.executable)
    try:
        finished = subprocess.run(
            [*program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=run.timeout_seconds,
        )
    except subprocess.TimeoutExpired:
        raise VelaError(
            f"Vela did not finish in {run.timeout_seconds:g} s and was stopped."
            " Give it longer with --timeout."
        ) from None
    except OSError as error:
        raise VelaError(f"Cannot run Vela as {program[0]}: {error.strerror}.") from None
    if status := finished.returncode:
        fate = f"crashed with signal {-status}" if status < 0 else f"failed with status {status}"
        said = _last_words(finished.stdout)
        raise VelaError(f"Vela {fate}" + (f". It said:\n{said}" if said else "."))


def _last_words(output: str) -> str:
    """The end of Vela's output, or of a Python traceback the message alone."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    kept = 1 if "Traceback (most recent call last):" in lines else _QUOTED_LINES
    return "\n".join(f"  {line[:300]}" for line in lines[-kept:])


def _collect(folder: Path, seconds: float) -> VelaOutput:
    try:
        (compiled,), (summary,) = folder.glob("*_vela.tflite"), folder.glob("*_summary_*.csv")
        (row,) = csv.DictReader(summary.read_text(errors="replace").splitlines())
        sram_bytes = round(float(row["sram_memory_used"]) * 1024)
        cycles = round(float(row["cycles_total"]))
    except (ValueError, KeyError, TypeError):
        raise VelaError("Vela ended without writing a compiled model and its summary.") from None
    return VelaOutput(compiled.read_bytes(), sram_bytes, cycles, seconds)


def vela_settings(device: Device) -> str:
    """The device as a Vela .ini file, so that boards and TOML files reach Vela too."""
    is_sram_only = device.constant_bus == device.sram_bus
    lines = [
        f"[System_Config.{_system_name(device)}]",
        f"core_clock={device.clock_hz}",
        "axi0_port=Sram",
        f"axi1_port={'OffChipFlash' if is_sram_only else _second_memory(device)}",
        *_memory_settings(device, "Sram", device.sram_bus),
    ]
    if not is_sram_only:
        lines += _memory_settings(device, _second_memory(device), device.constant_bus)
    lines += [
        "[Memory_Mode.Mode]",
        f"const_mem_area={'Axi0' if is_sram_only else 'Axi1'}",
        f"arena_mem_area={'Axi1' if device.dedicated_sram else 'Axi0'}",
        "cache_mem_area=Axi0",
    ]
    return "\n".join(lines) + "\n"


def _system_name(device: Device) -> str:
    return re.sub(r"\W", "_", device.system_config, flags=re.ASCII) or "System"


def _second_memory(device: Device) -> str:
    """Vela has one set of figures for each kind of memory, so a second SRAM is renamed."""
    if device.constant_bus.name != "Sram":
        return device.constant_bus.name
    return "Dram" if device.dedicated_sram else "OnChipFlash"


def _memory_settings(device: Device, name: str, bus: Bus) -> list[str]:
    figures = {
        "clock_scale": bus.bytes_per_cycle / device.npu.port_bytes,
        "burst_length": bus.burst_bytes,
        "read_latency": bus.read_latency_cycles,
        "write_latency": bus.write_latency_cycles,
        "max_reads": bus.max_reads,
        "max_writes": bus.max_writes,
    }
    return [f"{name}_{key}={value}" for key, value in figures.items()]
