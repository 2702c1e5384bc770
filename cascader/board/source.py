"""A probe as two files of C11 that is also C++11."""

from collections.abc import Mapping
from typing import NamedTuple

from cascader.board.log import TAG, as_word
from cascader.board.script import ProbeOp, ProbeScript, When
from cascader.containers.c.source import Sources, check_stem, render
from cascader.device.ports import PortSettings


class Probe(NamedTuple):
    script: ProbeScript
    fingerprint: str
    about: Mapping[str, str]  # what its log says of it
    ports: PortSettings  # which the driver should have


def probe_sources(probe: Probe, stem: str) -> Sources:
    """The texts of `stem`.c and `stem`.h."""
    check_stem(stem)
    values = {
        "script": probe.script,
        "npu": probe.script.device.npu,
        "stimuli": tuple(probe.script.stimuli),
        "ports": probe.ports,
        "opening": f"{TAG} {probe.fingerprint}",
        "about": {key: as_word(value) for key, value in probe.about.items()},
        "header": f"{stem}.h",
        "Op": ProbeOp,
        "When": When,
    }
    return Sources(*(render(f"probe.{kind}.jinja", stem, __package__, **values) for kind in "ch"))
