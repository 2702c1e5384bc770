from functools import cache
from typing import NamedTuple

import pytest

import cascader
from cascader.device.config import EthosuDeviceConfig
from tests.support.stand_in import StandIn, built


class Examined(NamedTuple):
    device: object
    examination: object
    probe: object
    folder: object

    def log(self, name="serial.log", first_trial=0, device=None, **faults):
        text = StandIn(device or self.device, **faults).log(self.probe, first_trial)
        (self.folder / name).write_text(text)
        return self.folder / name


@pytest.fixture(scope="session")
def examined(tmp_path_factory):
    @cache
    def examine(board):
        folder, device = tmp_path_factory.mktemp(board), EthosuDeviceConfig(board=board).device
        made = cascader.probe(board=board, output=folder / "probe.c").examination
        return Examined(device, made, built(folder / "probe.c", device.npu.family), folder)

    return examine
