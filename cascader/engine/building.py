"""Compiles the engine. The wheel's build runs this file alone, so it imports nothing of ours.

Every run asks for the library and few compile it, so what only compiling needs is imported then.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

_FOLDER = Path(__file__).parent
# Without fused multiplications, every machine rounds alike and so finds the same plans.
# The sizes in a damaged plan may overflow, which must give no worse than a wrong count.
_ARITHMETIC = ("-ffp-contract=off", "-fwrapv")
_FLAGS = ("-std=c++20", "-O2", *_ARITHMETIC, "-fPIC", "-fvisibility=hidden", "-shared", "-s")
_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
# What the last compilers to fall short lack: GCC 10 the cast, and Clang 15 the other two.
_PROBE = """#include <bit>
struct Pair { int a, b; };
int probe() { auto [a, b] = Pair(1, 2); return [&] { return a + std::bit_cast<int>(b); }(); }
"""
_REMEDY = (
    "Run `pip install ziglang`, which brings one, or name GCC 11, Clang 16 or a later one in CXX."
)


def system_compiler() -> list[str] | None:
    """`CXX`, or else `c++`, if that takes C++20. Visual C++ does not take these flags."""
    import shlex
    import shutil
    import subprocess

    command = shlex.split(os.environ.get("CXX", "c++"))
    if sys.platform == "win32" or not command or not shutil.which(command[0]):
        return None
    check = [*command, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    trial = subprocess.run(check, input=_PROBE, text=True, capture_output=True)
    return None if trial.returncode else command


def library() -> Path:
    """It is named for its sources, so a clone never runs one that was built from others."""
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for source in sorted((_FOLDER / "src").rglob("*.?pp")):
        digest.update(source.read_bytes())
    path = _FOLDER / f"engine-{digest.hexdigest()[:16]}{_SUFFIX}"
    if not path.exists():
        _compile(path)
    return path


def _compiler() -> list[str]:
    from importlib.util import find_spec

    if own := system_compiler():
        return own
    if not find_spec("ziglang"):
        raise OSError(f"Cascader's engine must be built, which takes a C++20 compiler. {_REMEDY}")
    # Zig would otherwise use every instruction of this processor, and a wheel goes to others.
    return [sys.executable, "-m", "ziglang", "c++", "-mcpu=baseline"]


def _compile(path: Path) -> None:
    """Others may be doing the same, so the library appears whole or not at all."""
    import subprocess
    from tempfile import TemporaryDirectory

    if not os.access(_FOLDER, os.W_OK):
        raise OSError(
            f"Cascader's engine must be built, and {_FOLDER} is read-only. Install Cascader again."
        )
    compiler = _compiler()
    with TemporaryDirectory(prefix="unfinished-", dir=_FOLDER) as folder:
        unfinished = Path(folder, path.name)
        command = [*compiler, *_FLAGS, str(_FOLDER / "src" / "engine.cpp"), "-o", str(unfinished)]
        result = subprocess.run(command, text=True, errors="replace", capture_output=True)
        if result.returncode:
            raise OSError(
                f"{result.stderr}\n`{' '.join(compiler)}` could not build Cascader's engine. "
                "To use Zig's compiler, run `pip install ziglang` and set CXX=none."
            )
        # Windows neither replaces nor removes a library that a process has loaded.
        try:
            unfinished.replace(path)
        except PermissionError:
            if not path.exists():
                raise
    for stale in set(_FOLDER.glob(f"engine-*{_SUFFIX}")) - {path}:
        with suppress(OSError):
            stale.unlink()
