"""What a command line of Vela 4 or 5 asks for. Vela itself judges whether it is valid."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cascader.containers.compiled import CompiledModel
from cascader.device.description import Device
from cascader.device.memory import Memory
from cascader.options import ReadOptions, SearchOptions, Technique
from cascader.program.steps import NpuStep

# These make Vela print something and stop.
_QUESTIONS = ("version", "api-version", "supported-ops-report", "list-config-files")
# These tune or trace Vela's own algorithms. They are listed so that abbreviations resolve alike.
_INDIFFERENT_SWITCHES = """
verbose-config verbose-graph verbose-quantization verbose-packing verbose-tensor-purpose
verbose-tensor-format verbose-schedule verbose-allocation verbose-high-level-command-stream
verbose-register-command-stream verbose-operators verbose-weights verbose-cycle-estimate
verbose-progress timing force-symmetric-int-weights show-subgraph-io-summary
debug-force-legacy-core debug-force-regor
"""
_INDIFFERENT_VALUES = "tensor-allocator recursion-limit hillclimb-max-iterations"
_SWITCHES = """
verbose-all verbose-performance show-cpu-operations separate-io-regions enable-debug-db
disable-chaining disable-fwd disable-cascading disable-buffering disable-ifm-reuse
"""
_VALUES: dict[str, tuple[Callable[[str], object], object]] = {  # the type and the default
    "list-configs": (str, None),
    "output-dir": (str, "output"),
    "output-format": (str, "tflite"),
    "accelerator-config": (str, "ethos-u55-256"),
    "system-config": (str, None),
    "memory-mode": (str, None),
    "optimise": (str, "Performance"),
    "arena-cache-size": (int, None),
    "cpu-tensor-alignment": (int, 16),
    "max-block-dependency": (int, None),
    "cop-format": (str, "COP1"),
    "experimental-softmax-int16-neg-exp-range": (float, None),
}
_USUAL_SOFTMAX_RANGE = 10.0


class _UnreadableError(Exception):
    """Vela will say what is wrong."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        raise _UnreadableError


def _parser() -> _Parser:
    parser = _Parser(add_help=False)
    parser.add_argument("network")
    for name in (*_QUESTIONS, *_INDIFFERENT_SWITCHES.split(), *_SWITCHES.split()):
        parser.add_argument(f"--{name}", action="store_true")
    for name in _INDIFFERENT_VALUES.split():
        parser.add_argument(f"--{name}")
    for name, (kind, default) in _VALUES.items():
        parser.add_argument(f"--{name}", type=kind, default=default)
    for name in ("config", "ignore-ops"):
        parser.add_argument(f"--{name}", action="append", default=[])
    return parser


class VelaRequest(NamedTuple):
    flags: argparse.Namespace  # under Vela's names

    @property
    def read(self) -> ReadOptions:
        names = ",".join(self.flags.ignore_ops).upper().replace("ARGMAX", "ARG_MAX").split(",")
        return ReadOptions(ignore_ops=tuple(filter(None, names)), exact_only=True)

    @property
    def search(self) -> SearchOptions:
        flags, without = self.flags, list[Technique]()
        if flags.disable_ifm_reuse:
            without += ["in-place", "overlap"]
        if flags.disable_buffering:
            without += ["depth-slices", "prefetch"]
        return SearchOptions(
            cascade=not flags.disable_cascading,
            separate_io_regions=flags.separate_io_regions,
            cop_format=flags.cop_format,
            without=tuple(without),
            overlay_fast_memory=True,  # the firmware's arena has no room for it
        )

    def limited(self, device: Device) -> Device:
        """With no more block dependency than is allowed."""
        if (allowed := self.flags.max_block_dependency) is None:
            return device
        most = min(allowed, device.npu.max_block_dependency)
        return replace(device, npu=replace(device.npu, max_block_dependency=most))

    def beyond_us(self) -> Iterator[str]:
        """Why no plan of ours would honour it."""
        flags = self.flags
        if flags.enable_debug_db:
            yield "--enable-debug-db describes Vela's own commands"
        if flags.experimental_softmax_int16_neg_exp_range not in (None, _USUAL_SOFTMAX_RANGE):
            yield "--experimental-softmax-int16-neg-exp-range changes what the model computes"

    def broken_by(self, compiled: CompiledModel) -> Iterator[str]:
        """The flags that a file does not honour, of those that the search knows nothing of."""
        flags, buffers = self.flags, compiled.program.buffers
        kernels = [step for step in compiled.program.steps if isinstance(step, NpuStep)]
        in_arena = (Memory.SRAM, Memory.DRAM)
        spans = (tensor.span for tensor in compiled.tensors)
        offsets = (span.offset for span in spans if buffers[span.buffer].memory in in_arena)
        if any(offset % flags.cpu_tensor_alignment for offset in offsets):
            yield "--cpu-tensor-alignment"
        weights = (buffers[span.buffer].memory for step in kernels for span in step.weights)
        if flags.disable_buffering and any(memory is not Memory.FLASH for memory in weights):
            yield "--disable-buffering"
        if flags.disable_chaining and any(step.chain for step in kernels):
            yield "--disable-chaining"
        if flags.disable_fwd and any(step.fast_weights for step in kernels):
            yield "--disable-fwd"


def request_of(arguments: Sequence[str]) -> VelaRequest | None:
    """None if there is nothing to compile: a question for Vela, or a mistake for it to report."""
    try:
        flags = _parser().parse_args(arguments)
    except _UnreadableError:
        return None
    asked = (getattr(flags, name.replace("-", "_")) for name in (*_QUESTIONS, "list-configs"))
    return None if any(asked) else VelaRequest(flags)
