"""What `compile` tells the author of the firmware about running and proving a result."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from cascader.checker.findings import quoted
from cascader.commands.compiling import Compiled
from cascader.containers.c_array import c_identifier
from cascader.containers.tflite.micro_kernels import resolver_method
from cascader.device.description import Runtime
from cascader.device.ports import port_settings, stand_in_setting, without_fast_memory
from cascader.program.plan_file import Plan, RuntimeNeeds
from cascader.program.timeline import time_program
from cascader.report.wording import counted

_NAMED_FUNCTIONS = 8
_DIRECT_DRIVE = (
    "Under Linux, load it in LiteRT with Arm's Ethos-U delegate, which drives the NPU directly and"
    " allocates for itself. TFLite Micro cannot run it."
)
_INPUTS_OVERWRITTEN = "An inference may overwrite its inputs (see --keep-inputs)."


def micro_checklist(compiled: Compiled) -> list[str]:
    """For a .tflite file."""
    plan, needs = compiled.plan, compiled.plan.runtime
    assert needs is not None
    if plan.search.packs_operands:
        return [_DIRECT_DRIVE, *_about_fast_memory_of_linux(compiled)]
    if plan.device.runtime is Runtime.NXP_DELEGATE:
        facts = [
            "Under Linux, load it in LiteRT with NXP's Ethos-U delegate, which allocates for"
            " itself. The rest of this list is for TFLite Micro."
        ]
    else:
        facts = []
    place = "SRAM" if plan.device.constants_in_sram else "memory that the NPU can read"
    methods = {name: resolver_method(name) for name in needs.operators}
    calls = (f"{call}()" if call else f"your own {name}" for name, call in methods.items())
    facts += [
        f"Put the model's {len(compiled.data):,} bytes in {place}, aligned to 16.",
        f"Register {counted(len(methods), 'operator')}: {', '.join(calls)}.",
        f"Give TFLite Micro an arena of {compiled.arena_bytes:,} bytes, aligned to 16.",
        *_about_kernels(needs),
    ]
    if needs.resource_variables:
        facts.append(
            "Pass the interpreter MicroResourceVariables::Create(allocator,"
            f" {needs.resource_variables}), with an allocator on that arena."
        )
    facts += _about_fast_memory(compiled, "the arena stands in")
    facts += _about_second_format(plan)
    return [*facts, about_ports(plan), *_about_inputs(plan, needs)]


def about_ports(plan: Plan) -> str:
    settings = port_settings(plan.device, resident_commands=plan.has_resident_commands)
    listed = ", ".join(f"{name}={value}" for name, value in settings.macros.items())
    return f"Compile the driver with {listed}: the cycles are for those ports."


def _with_a_stand_in(plan: Plan) -> str:
    cycles = time_program(plan.program, without_fast_memory(plan.device)).cycles
    return f"set NPU_REGIONCFG_2={stand_in_setting(plan.device)}, and expect {cycles:,} cycles"


def _about_kernels(needs: RuntimeNeeds) -> Iterator[str]:
    if needs.uncounted:
        yield f"Add to it what {', '.join(needs.uncounted)} needs: that is not known here."


def _about_fast_memory(compiled: Compiled, otherwise: str) -> Iterator[str]:
    if size := compiled.fast_memory_bytes:
        yield (
            f"Give ethosu_init() {size:,} bytes of fast memory. Without any, {otherwise}:"
            f" {_with_a_stand_in(compiled.plan)}."
        )


def _about_fast_memory_of_linux(compiled: Compiled) -> Iterator[str]:
    if size := compiled.fast_memory_bytes:
        yield f"The kernel's driver must have {size:,} bytes of SRAM for the NPU."


def _about_second_format(plan: Plan) -> Iterator[str]:
    if plan.search.cop_format == "COP2":
        yield (
            "The core driver must be one that reads COP2, which 1.0.0 does not, and must be given"
            f" {plan.summary.sram_bytes:,} bytes of fast memory, whatever the memory mode."
        )


def _about_inputs(plan: Plan, needs: RuntimeNeeds) -> Iterator[str]:
    if plan.search.separate_io_regions:
        yield (
            f"Inputs and outputs take {needs.arena.io_bytes:,} bytes of the arena, even if the"
            " firmware points them elsewhere. The driver must maintain caches for all regions."
        )
    elif not plan.search.keep_inputs:
        yield _INPUTS_OVERWRITTEN
    if needs.fixed_io:
        names = ", ".join(quoted(plan.tensors[number].name) for number in needs.fixed_io)
        yield f"Leave {names} where the runtime puts them: they have no region of their own."


def raw_checklist(compiled: Compiled) -> list[str]:
    search = compiled.plan.search
    facts = [
        "Pass cmd_data to ethosu_invoke_v3(), with weight_data as base address 0 and a scratch of"
        f" {compiled.arena_bytes:,} bytes as base address 1, each aligned to 16.",
        "Each input and output lies at its offset in its region: see input_offset, input_region,"
        " output_offset and output_region.",
        *_about_fast_memory(compiled, "pass that much more DRAM as base address 2"),
        *_about_second_format(compiled.plan),
        about_ports(compiled.plan),
    ]
    if compiled.kept_bytes:
        facts.append("Set each variable to its zero point at first, and keep it between runs.")
    if not (search.keep_inputs or search.separate_io_regions):
        facts.append(_INPUTS_OVERWRITTEN)
    return facts


def c_checklist(plan: Plan, compiled: Compiled, source: str) -> list[str]:
    prefix = _prefix(source)
    facts = [
        "Build the source with Arm's Ethos-U core driver, 22.05 or later. It needs no interpreter"
        " and no heap, and maintains a Cortex-M's data cache itself.",
        f"Give {prefix}_init() and every run an arena of {compiled.arena_bytes:,} bytes, aligned"
        " to 16.",
    ]
    if compiled.kept_bytes:
        facts.append(f"Its first {compiled.kept_bytes:,} bytes must survive between runs.")
    facts += [*_about_fast_memory(compiled, "the arena stands in"), about_ports(plan)]
    if plan.has_resident_commands:
        facts.append(
            "The commands run from the arena. If the driver must fetch other models' from flash,"
            f" define {prefix.upper()}_RESIDENT_COMMANDS as 0."
        )
    facts += _about_functions(compiled.header or "", prefix)
    if plan.search.max_call_seconds:
        step = f"{prefix}_step{'_rows' * plan.is_streamed}()"
        facts.append(f"{step} makes one of its {counted(plan.summary.driver_calls, 'call')}.")
    if plan.is_streamed:
        facts.append(f"Run it with {prefix}_run_rows(), and a callback for each streamed side.")
    if not plan.search.keep_inputs and len(plan.model.inputs) > plan.search.stream_input:
        facts.append(_INPUTS_OVERWRITTEN)
    return facts


def _about_functions(header: str, prefix: str) -> Iterator[str]:
    if names := re.findall(rf"(?m)^int ({prefix}_\w+_\d+)\(", header):
        listed = ", ".join(f"{name}()" for name in names[:_NAMED_FUNCTIONS])
        yield (
            f"Define {counted(len(names), 'function')} for what the NPU cannot run, as the header"
            f" declares: {listed}{', and so on' * (len(names) > _NAMED_FUNCTIONS)}. Or cut the"
            " model short with --inputs and --outputs."
        )


def proof_on_a_board(compiled: Compiled, source: str | None, self_test: str | None) -> list[str]:
    """`source` and `self_test` are the paths of generated C and of a self-test, if written."""
    test = compiled.self_test
    if test is None:
        return [
            "To prove it on yours, compile with --self-test FILE.c, and call that file's two"
            " functions around an inference."
        ]
    if source:
        how = f"call {_prefix(source)}_self_test(), which must return 0"
    else:
        prefix = _prefix(self_test or "")
        how = (
            f"call {prefix}_fill() on each input, run an inference, and call {prefix}_check() on"
            " each output: all must return 0"
        )
    lines = [f"To prove it on yours, {how}."]
    if not (test.operand_crc32s or any(answer.crc32 is not None for answer in test.answers)):
        return [*lines, "No result has a checksum, so it proves only the constants and commands."]
    if left_out := sum(answer.crc32 is None for answer in test.answers):
        lines.append(f"Float outputs of CPU operators ({left_out}) are left out of the self-test.")
    if not test.is_independent:
        lines.append("Without a reference, the self-test's checksums are Cascader's own results.")
    if not test.unsaturated:
        lines.append("Every input tried saturates the outputs, so the self-test proves little.")
    return lines


def _prefix(path: str) -> str:
    return c_identifier(PurePath(path).stem)
