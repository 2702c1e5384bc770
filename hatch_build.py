"""Puts the compiled engine into the wheel. Without a compiler, it takes Zig's from the index."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

_BUILDING = runpy.run_path(str(Path(__file__).parent / "cascader" / "engine" / "building.py"))


class EngineHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if _BUILDING["system_compiler"]() else ["ziglang>=0.13"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = _BUILDING["library"]()
        if version != "editable":
            build_data["force_include"][str(library)] = f"cascader/engine/{library.name}"
        # It is loaded through ctypes, so one wheel serves every Python on its platform.
        build_data |= {"pure_python": False, "tag": f"py3-none-{_platform()}"}


def _platform() -> str:
    """This machine's, since Python's own may claim older systems, or two kinds of processor."""
    return next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
