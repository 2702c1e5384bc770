"""The driver's settings for the ports, and what generated C does if they are not those."""

import subprocess

import pytest

import cascader
from cascader.device.ports import port_settings
from tests.support import sample_models
from tests.support.commands import run, words
from tests.support.firmware import generate, saved
from tests.support.target import SOURCES, WARNINGS, macros_of, tool

U65 = ("-d", "ethos-u65-256", "--memory-mode", "Dedicated_Sram")

# What a driver of version 1 shows of itself.
DRIVER = """
#define ETHOSU_TYPES_H
#define ETHOSU_DRIVER_VERSION_MAJOR 1
#include <stdint.h>
struct ethosu_driver { uint64_t fast_memory; };
uint64_t ethosu_address_remap(uint64_t address, int index);
unsigned ethosu_config_select(uint64_t address, int index);
"""
MAIN = """
#include <stdio.h>
#include "net.h"
static const char *settings;
uint64_t ethosu_address_remap(uint64_t address, int index) { return address; }
unsigned ethosu_config_select(uint64_t address, int index) { return settings[index + 1] - '0'; }
int main(int count, char **words) {
    static _Alignas(16) uint8_t arena[NET_ARENA_BYTES], fast[16];
    struct ethosu_driver npu = { count > 2 ? (uintptr_t)fast : 0 };
    settings = words[1];
    printf("%d", net_init(&npu, arena));
}
"""


@pytest.mark.parametrize(
    ("mode", "settings"),
    [  # as in Arm's guide to its virtual platforms
        ("Sram_Only", (1, 1, 0, None)),
        ("Shared_Sram", (2, 3, 0, None)),
        ("Dedicated_Sram", (2, 3, 2, 1)),
    ],
)
def test_each_memory_mode_has_arms_settings(mode, settings):
    device = cascader.EthosuDeviceConfig("ethos-u65-256", memory_mode=mode).device
    assert port_settings(device) == settings


def test_a_mode_with_its_sram_on_the_other_port(tmp_path):
    (config := tmp_path / "swapped.toml").write_text("""
        [system_configs.Own]
        clock_hz = 5e8
        axi0 = { kind = "Dram" }
        axi1 = { kind = "Sram" }
        [memory_modes.Swapped]
        constants = "axi0"
        arena = "axi1"
        cache = "axi1"
    """)
    device = cascader.EthosuDeviceConfig("ethos-u65-256", config=config).device
    assert port_settings(device) == (1, 1, 2, None)


@pytest.mark.parametrize("name", ["net.c", "npu.tflite", "npu.npz"])
def test_compile_lists_them(tmp_path, name):
    said = run("compile", saved(sample_models.classifier, tmp_path), *U65, "-o", tmp_path / name)
    listed = "NPU_QCONFIG=2, NPU_REGIONCFG_0=3, NPU_REGIONCFG_1=2, NPU_REGIONCFG_2=1"
    assert listed in words(said.output)


def test_resident_commands_need_the_srams_port_or_the_build_fails(tmp_path):
    generate(saved(sample_models.recurrent, tmp_path), "--board", "himax-we2", "--resident-weights")
    macros = macros_of(tmp_path / "net.h")
    assert macros["NPU_QCONFIG"] == 1
    assert macros["ESTIMATED_CYCLES"] < macros["ESTIMATED_CYCLES_WITHOUT_RESIDENT_COMMANDS"]

    def complaint(*defined):
        flags = [*WARNINGS, "-I", SOURCES, *(f"-D{each}" for each in defined)]
        command = ["gcc", *flags, "-fsyntax-only", tmp_path / "net.c"]
        return subprocess.run(command, capture_output=True, text=True).stderr

    tool("gcc", "--version")
    assert "NPU_QCONFIG selects another port" in complaint("NPU_QCONFIG=2")
    assert "NPU_QCONFIG selects" in complaint("NPU_QCONFIG=0", "NET_RESIDENT_COMMANDS=0")
    assert "NPU_REGIONCFG_1 selects" in complaint("NPU_REGIONCFG_1=2")
    assert not complaint("NPU_QCONFIG=0", "NPU_REGIONCFG_0=2")
    assert not complaint("NPU_QCONFIG=2", "NET_RESIDENT_COMMANDS=0")
    assert not complaint("NPU_QCONFIG=2", "NET_CHECK_PORTS=0")


def test_init_asks_a_driver_that_can_tell(tmp_path):
    generate(saved(sample_models.classifier, tmp_path), *U65)
    macros = macros_of(tmp_path / "net.h")
    assert macros["ESTIMATED_CYCLES"] < macros["ESTIMATED_CYCLES_WITHOUT_FAST_MEMORY"]
    (tmp_path / "version.h").write_text(DRIVER)
    (tmp_path / "main.c").write_text(MAIN)
    unused = ["-ffunction-sections", "-Wl,--gc-sections"]
    tool("gcc", "-include", "version.h", "-I", SOURCES, *unused, "main.c", "net.c", folder=tmp_path)

    def init(*arguments):
        return int(tool(tmp_path / "a.out", *arguments))

    assert init("2321", "fast") == init("3330", "fast") == init("2323") == 0
    for wrong in (
        ("2301", "fast"),
        ("1321", "fast"),
        ("2121", "fast"),
        ("2323", "fast"),
        ("2321",),
    ):
        assert init(*wrong) == macros["ERROR_PORTS"]
