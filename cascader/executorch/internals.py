"""All that Cascader uses of ExecuTorch beyond its public interface.

ExecuTorch has no hook for another compiler. The runtime finds a back end by the name of the class
that compiled the delegate, and that class cannot be derived from. So `EthosUBackend.preprocess` is
wrapped, once. The wrapper takes only delegates whose compile specs carry our mark, and so an
`EthosUPartitioner` in the same process still gets Vela.

For those, we stand in for Vela alone, and write its raw output. ExecuTorch does all else, and so
follows each field of the compile spec as it always does.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from cascader.containers.raw.pte import SPEC_KEY
from cascader.errors import InputError

KNOWN_VERSIONS = ("1.4", "1.5", "1.6")

# From our mark, the TOSA and where each of its tensors comes from, to Vela's raw output.
Compile = Callable[[bytes, bytes, Mapping[str, str]], bytes]
# ExecuTorch splits its command line at spaces, even within this folder's name.
_FOLDER = re.compile(r"--output-dir=(.*)[/\\]output \1[/\\]out\.tosa")


def require_known_version() -> None:
    try:
        found = version("executorch")
    except PackageNotFoundError:
        raise InputError("CascaderPartitioner needs ExecuTorch: pip install executorch") from None
    if ".".join(found.split(".")[:2]) not in KNOWN_VERSIONS:
        raise InputError(
            f"CascaderPartitioner knows ExecuTorch {', '.join(KNOWN_VERSIONS)}, and this is "
            f"{found}. It relies on private parts of the Arm back end, which may have changed. "
            f"Upgrade Cascader, or pip install 'executorch=={KNOWN_VERSIONS[-1]}.*'"
        )


try:
    from executorch.backends.arm import arm_vela
    from executorch.backends.arm._passes import ArmPassManager
    from executorch.backends.arm.ethosu import EthosUBackend
    from executorch.backends.arm.ethosu import EthosUPartitioner as EthosUPartitioner
    from executorch.exir.backend.compile_spec_schema import CompileSpec
except ImportError as error:
    raise ImportError(
        f"cascader.executorch needs the Arm back end of ExecuTorch {KNOWN_VERSIONS[0]} to "
        f"{KNOWN_VERSIONS[-1]} ({error}). In Cascader's folder: pip install executorch '.[tosa]'"
    ) from error


def divert(partitioner: Any, mark: bytes, compile: Compile) -> None:
    """Send the delegates that `partitioner` makes to `compile`."""
    _wrap_backend(compile)
    spec = partitioner.delegation_spec
    marked = [*spec.compile_specs, CompileSpec(SPEC_KEY, mark)]
    partitioner.delegation_spec = spec._replace(compile_specs=marked)


@cache
def _wrap_backend(compile: Compile) -> None:
    stock = EthosUBackend.preprocess

    def preprocess(edge_program: Any, compile_specs: list[Any]) -> Any:
        marks = [each.value for each in compile_specs if each.key == SPEC_KEY]
        if not marks:
            return stock(edge_program, compile_specs)
        origins: dict[str, str] = {}
        transform = ArmPassManager.transform_to_backend_pipeline

        def transform_and_note(*arguments: Any, **keywords: Any) -> Any:
            module = transform(*arguments, **keywords)
            origins.update((n.name, origin) for n in module.graph.nodes if (origin := _origin(n)))
            return module

        def main(arguments: list[str]) -> None:
            found = _FOLDER.search(" ".join(arguments))
            assert found is not None
            folder = Path(found[1])
            data = compile(marks[0], (folder / "out.tosa").read_bytes(), origins)
            (folder / "output").mkdir(exist_ok=True)
            (folder / "output" / "out_vela.npz").write_bytes(data)

        with (
            patch.object(ArmPassManager, "transform_to_backend_pipeline", transform_and_note),
            patch.object(arm_vela, "vela", SimpleNamespace(main=main)),
        ):
            return stock(edge_program, [s for s in compile_specs if s.key != SPEC_KEY])

    EthosUBackend.preprocess = staticmethod(preprocess)


def _origin(node: Any) -> str | None:
    """The module and the function that a node of the lowered graph comes from."""
    stack = [each for each in (node.meta.get("nn_module_stack") or {}).values() if each[0]]
    function = (node.meta.get("torch_fn") or ("", ""))[-1].partition(".")[-1]
    function = function.partition(".")[0]  # of "OpOverload.index_select.default" too
    module = f"{stack[-1][0]} ({str(stack[-1][1]).rpartition('.')[-1]})" if stack else ""
    return " in ".join(filter(None, (function, module))) or None
