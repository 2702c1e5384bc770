"""Compiles the engine. The wheel's build runs this file alone, so it imports nothing of ours.

Every run asks for the library and few compile it, so what only compiling needs is imported then.
"""

import hashlib
import os
import sys
from pathlib import Path

_FOLDER = Path(__file__).parent
# Without fused multiplications, every machine rounds alike and so finds the same plans.
_FLAGS = ("-std=c++20", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-shared", "-s")
_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_PROBE = "#include <bit>\n#include <compare>\nauto x = std::bit_cast<double>(0LL);\n"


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


def _compile(path: Path) -> None:
    import subprocess

    compiler = system_compiler() or [sys.executable, "-m", "ziglang", "c++"]
    unfinished = path.with_name(f"unfinished-{os.getpid()}{_SUFFIX}")
    command = [*compiler, *_FLAGS, str(_FOLDER / "src" / "engine.cpp"), "-o", str(unfinished)]
    result = subprocess.run(command, text=True, capture_output=True)
    if result.returncode:
        raise OSError(f"Cascader's engine did not compile. Install it again.\n{result.stderr}")
    for stale in _FOLDER.glob(f"engine-*{_SUFFIX}"):
        if stale != path:
            stale.unlink(missing_ok=True)
    unfinished.replace(path)
