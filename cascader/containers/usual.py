"""The container that a model goes into unless told otherwise. Planning imports only this."""

from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT
from cascader.files import StrPath
from cascader.frontends.loader import format_of
from cascader.integers import round_up
from cascader.program.steps import Program


def usual_container(model: StrPath | None) -> str:
    return "raw" if model is not None and format_of(model) == ".tosa" else "tflite"


def scratch_bytes(program: Program, device: Device) -> int:
    """The arena of a raw container, which holds nothing but the plan."""
    return round_up(program.extent_bytes(device.arena), ALIGNMENT)
