"""Running kernels on NumPy arrays. TVM checks little, so everything is checked here first."""

import functools
import inspect
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm

from cascader.errors import InputError
from cascader.kernels.knobs import Config
from cascader.kernels.launches import Array, Launch
from cascader.kernels.opdef import OpDef, for_target
from cascader.kernels.rewrites import allow_any_address
from cascader.kernels.rules import ADD_TO, WRITE_TO, check_req
from cascader.kernels.signatures import launch_by_signature
from cascader.registry import Op

_signature = functools.cache(inspect.signature)
_Items = tuple[tuple[str, Any], ...]


class KernelTiming(NamedTuple):
    config: Config | None  # None for the fallback
    seconds: float


def run(
    name: str,
    *operands: Any,
    req: str = WRITE_TO,
    out: Array | None = None,
    target: str = "cpu",
    config: Config | None = None,
    **attrs: Any,
) -> Array:
    """Run a kernel, compiling the variant on first use, and return its result.

    `out` receives the result, or with `req="kAddTo"` has it added. `config` sets the knobs of a
    dispatchable kernel; `tune` finds the best.
    """
    return _prepare(name, operands, req, out, target, config, attrs)()


def tune(
    name: str, *operands: Any, repeat: int = 3, target: str = "cpu", **attrs: Any
) -> list[KernelTiming]:
    """Time every configuration of a dispatchable kernel on these operands, fastest first."""
    opdef = for_target(name, target)
    if not opdef.dispatchable:
        raise InputError(f"{name} has no knobs to tune")
    variant = _launch(opdef, WRITE_TO, operands, attrs).variant
    timings = []
    for config in (None, *opdef.config_space(variant)):
        call = _prepare(name, operands, WRITE_TO, None, target, config, attrs)
        call()  # compiles, and warms the caches
        timings.append(KernelTiming(config, min(timeit.repeat(call, number=1, repeat=repeat))))
    return sorted(timings, key=lambda timing: timing.seconds)


def _prepare(
    name: str,
    operands: Sequence[Any],
    req: str,
    out: Array | None,
    target: str,
    config: Config | None,
    attrs: dict[str, Any],
) -> Callable[[], Array]:
    opdef = for_target(name, target)
    try:
        if req == ADD_TO and ADD_TO not in opdef.axes.get("req", ()):
            raise InputError(f"it only overwrites its result, so req cannot be {ADD_TO!r}")
        check_req(req, out)
        launch = _launch(opdef, req, operands, attrs)
        _check_variant(opdef, launch.variant)
        _check_out(out, launch)
    except InputError as error:
        raise InputError(f"{opdef.name}: {error}") from None
    if opdef.is_cuda and not tvm.cuda().exist:
        raise InputError(f"{opdef.name} needs a CUDA GPU, and TVM finds none; use target 'cpu'")
    knobs = None if config is None else tuple(config.items())
    function = _compiled(opdef, opdef.arg_combination.index(launch.variant), knobs)
    return functools.partial(_execute, function, launch, req, out)


def _launch(opdef: OpDef, req: str, operands: Sequence[Any], attrs: dict[str, Any]) -> Launch:
    attrs = opdef.respell(attrs)
    launcher = Op.get(opdef.name).get_attr("launch")
    if launcher is None:
        return launch_by_signature(opdef, req, operands, attrs)
    signature = _signature(launcher)
    try:
        signature.bind(*operands, **attrs)
    except TypeError as error:
        raise InputError(f"{error}; it takes {', '.join(signature.parameters)}") from None
    launch: Launch = launcher(*operands, **attrs)
    return launch._replace(variant=launch.variant | ({"req": req} if "req" in opdef.axes else {}))


def _check_variant(opdef: OpDef, variant: dict[str, Any]) -> None:
    for axis, value in variant.items():
        if value not in opdef.axes[axis]:
            choices = ", ".join(map(str, opdef.axes[axis]))
            raise InputError(f"{axis} {value} is not supported; it must be one of {choices}")


def _check_out(out: object, launch: Launch) -> None:
    if out is None:
        return
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise InputError("`out` must be a NumPy array that can be written")
    if (out.dtype.name, out.shape) != (launch.dtype, launch.shape):
        raise InputError(
            f"`out` has dtype {out.dtype} and shape {out.shape}, "
            f"but the result has {launch.dtype} and {launch.shape}"
        )


def _execute(function: Callable[..., None], launch: Launch, req: str, out: Array | None) -> Array:
    arrays = [each for each in launch.inputs if isinstance(each, np.ndarray)]
    result = np.empty(launch.shape, launch.dtype) if out is None else out
    if result.size == 0 or any(array.size == 0 for array in arrays):
        if req != ADD_TO:
            result[...] = 0  # TVM refuses empty arrays, and the sum of nothing is 0
        return result
    in_place = _is_plain(result) and not any(np.may_share_memory(result, a) for a in arrays)
    work = result if in_place else result.astype(launch.dtype, order="C")
    inputs = [_plain(each) if isinstance(each, np.ndarray) else each for each in launch.inputs]
    written = work.reshape(launch.kernel_shape)
    function(*inputs, *([written] if req == ADD_TO else []), written)
    if not in_place:
        result[...] = work
    return result


def _is_plain(array: Array) -> bool:
    """Whether TVM can take the array as it is. It wants even an input to be writable."""
    return bool(array.flags.carray and array.dtype.isnative)


def _plain(array: Array) -> Array:
    return array if _is_plain(array) else array.copy(order="C")


@functools.cache
def _compiled(opdef: OpDef, index: int, knobs: _Items | None) -> Callable[..., None]:
    schedule, _ = opdef.invoke(opdef.arg_combination[index], None if knobs is None else dict(knobs))
    if opdef.is_cuda:
        target = tvm.target.Target.from_device(tvm.cuda())
        return functools.partial(_on_gpu, tvm.compile(schedule.mod, target=target))
    host = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
    executable = tvm.compile(allow_any_address(schedule.mod["main"]), target=host)
    function: Callable[..., None] = executable.jit().main
    return function


def _on_gpu(function: Callable[..., None], *args: Any) -> None:
    copies = [tvm.runtime.tensor(a, tvm.cuda()) if isinstance(a, np.ndarray) else a for a in args]
    function(*copies)
    args[-1][...] = copies[-1].numpy()
