"""A plan as generated C."""

from cascader.containers.c.firmware import firmware_of
from cascader.containers.c.source import Section, module_sources
from cascader.containers.formats import Cargo, Packed


def pack(cargo: Cargo) -> Packed:
    plan = cargo.plan
    firmware = firmware_of(cargo.graph, plan.program, plan.device)
    source, header = module_sources(firmware, [Section("", plan, cargo.self_test())], cargo.stem)
    sizes = firmware.arena_bytes, firmware.kept_bytes
    return Packed(source.encode(), *sizes, header, flash_bytes=firmware.flash_bytes)
