"""Reads a combination's phrase back as the settings that give it.

This is the inverse of `backends/combinations.py`. A phrase fixes a few settings, and phrases that
agree wherever they overlap make up one step. Nothing here need be right for the examination to be
sound: each program is decoded again, and counts only for the combinations that it really has.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from cascader.device.memory import BRICK
from cascader.operators.geometry import Shape
from cascader.operators.npu import (
    BINARY,
    ELEMENT_BYTES,
    ELEMENTWISE,
    Activation,
    Kind,
    Rounding,
    Sampling,
    StoredOrder,
    Upscale,
)

Recipe = dict[str, Any]

_ACTIVATIONS = {"a table": Activation.TABLE, **{each.value: each for each in Activation}}
_UPSCALES = {"upscaled": Upscale.NEAREST, "upscaled with zeros": Upscale.ZEROS}
# A program of several operations hands on plain 8-bit maps.
_PLAIN = {"ofm_dtype": "int8", "ofm_bits": 8, "ofm_layout": "NHWC", "ofm_traits": ()}
_CHAIN = {**_PLAIN, "sequence": "chain", "ifm_traits": (), "ifm_bits": 8, "wide": False}


class Ingredient(NamedTuple):
    combination: str
    settings: Recipe
    is_extra: bool  # a step is whole without it


def blend(ingredients: Iterable[Ingredient]) -> Recipe:
    """The settings of each, in order, that agrees with those before it."""
    recipe: Recipe = {}
    for _, settings, _ in ingredients:
        for name, value in settings.items():
            if recipe.get(name, value) != value:
                break
        else:
            recipe |= settings
    return recipe


@cache
def ingredient(combination: str) -> Ingredient | None:
    """None for a phrase of a form that is not known here."""
    head, *clauses = combination.split(", ")
    for pattern, read, is_extra in _FORMS:
        if found := re.fullmatch(pattern, head):
            return Ingredient(combination, read(clauses, *found.groups()), is_extra)
    return None


def _of(name: str) -> Recipe:
    """For a kind, or for the unit that all elementwise kinds share."""
    if name == "elementwise":
        return {"unit": name}
    kind = Kind(name)
    unit = "elementwise" if kind in ELEMENTWISE else name
    return {"kind": kind, "unit": unit, "binary": kind in BINARY}


def _after(clauses: list[str], prefix: str) -> str | None:
    return next((each.removeprefix(prefix) for each in clauses if each.startswith(prefix)), None)


def _edges(clauses: list[str]) -> Recipe:
    upscale = next((_UPSCALES[each] for each in clauses if each in _UPSCALES), Upscale.NONE)
    return {"padded": "padded" in clauses, "upscale": upscale}


def _path(clauses: list[str], kind: str, first: str, second: str | None, result: str) -> Recipe:
    dtypes = {"ifm": first, "ifm2": second or first, "ofm": result}
    return {
        **_of(kind),
        **{f"{role}_dtype": dtype for role, dtype in dtypes.items()},
        **{f"{role}_bits": 8 * ELEMENT_BYTES[dtype] for role, dtype in dtypes.items()},
        "activation": _ACTIVATIONS[_after(clauses, "with ") or "none"],
        "index_dtype": _after(clauses, "indexed by "),
    }


def _width(clauses: list[str], kind: str, bits: str) -> Recipe:
    recipe = {**_of(kind), "ifm_bits": int(bits)}
    if {"part kernel", "depth first"} & set(clauses):
        formats = {"sparse": "sparse" in clauses, "fast": "fast weights" in clauses}
        if formats["fast"]:  # which spell out their padding, and take much flash in a large window
            recipe |= {"window": (), "padded": False, "ifm_layout": "NHWC", "ofm_layout": "NHWC"}
        return {**recipe, **formats, "part_kernel": "part kernel" in clauses}
    one_scaled = _after(clauses, "one operand scaled with ")
    return {
        **recipe,
        "wide": "wide accumulators" in clauses,
        "summed_zero_point": "an input zero point" in clauses,
        "one_scaled": one_scaled and Rounding(one_scaled.split()[0]),
    }


def _window(clauses: list[str], kind: str) -> Recipe:
    names = ("in pieces", "strided", "dilated", "starting inside the map")
    return {**_of(kind), **_edges(clauses), "window": tuple(n for n in names if n in clauses)}


def _operand(clauses: list[str], unit: str, role: str, bits: str, layout: str) -> Recipe:
    recipe = {**_of(unit), f"{role}_bits": int(bits), f"{role}_layout": layout}
    traits = tuple(each for each in clauses if each != "padded" and each not in _UPSCALES)
    if role == "ifm":
        recipe |= _edges(clauses)
    elif role == "ifm2" and unit == "elementwise":
        recipe |= {"binary": True, "scalar": False} | ({"broadcast": ()} if traits else {})
    return {**recipe, f"{role}_traits": traits}


def _second_operand(clauses: list[str], which: str) -> Recipe:
    axes = (_after(clauses, "broadcast in ") or "").split(" and ")
    return {
        "unit": "elementwise",
        "binary": True,
        "scalar": which == "scalar",
        "broadcast": tuple(axis for axis in axes if axis),
        "reversed": "reversed" in clauses,
    }


def _micro_block(_: list[str], unit: str, bits: str, shape: str, macs: str) -> Recipe:
    micro = Shape(*map(int, shape.split("x")))
    if unit == "rescale" and micro.depth < BRICK:  # which it has only to load a bias
        return {**_accumulators([], unit), "micro": micro, "ifm_bits": int(bits) // 4}
    recipe = {**_of(unit), "ifm_bits": int(bits), "micro": micro}
    if unit == "conv" and micro.depth == BRICK and int(macs) <= 256:
        recipe |= {"pointwise": True, "window": (), "padded": False, "part_kernel": False}
    return recipe


def _block(clauses: list[str], unit: str) -> Recipe:
    recipe = {**_of(unit), "block": tuple(clauses)}
    if "broadcast from over a chaining buffer" in clauses:
        recipe |= {"binary": True, "scalar": False, "broadcast": ("height",)}
    return recipe


def _scales(_: list[str], kind: str, bits: str, what: str) -> Recipe:
    return {**_of(kind), "ifm_bits": int(bits), what.replace(" ", "_"): True}


def _accumulators(_: list[str], unit: str) -> Recipe:
    """A rescale that stores nothing loads a bias, to which the next step adds its products."""
    recipe = {"sequence": "accumulators", "biased": unit in ("rescale", "matmul"), "block": ()}
    return {**_of("conv" if unit == "rescale" else unit), **recipe, "ofm_traits": ()}


def _pair(clauses: list[str]) -> Recipe:
    recipe = {**_PLAIN, "sequence": "pair", "pair": tuple(clauses)}
    turned = {"ofm_traits": (f"transposed to {StoredOrder.WHC.name}",)}
    return {**recipe, **_of("max_pool"), "block": ()} | (turned if "rearranged" in clauses else {})


_Reader = Callable[..., Recipe]
_FORMS: tuple[tuple[str, _Reader, bool], ...] = (
    (r"(\w+) from (\w+)(?: and (\w+))? to (\w+)", _path, False),
    (r"(\w+) of (\d+) bits", _width, False),
    (r"(\w+) window", _window, False),
    (r"(\w+) (ifm|ifm2|ofm) of (\d+) bits in (\w+)", _operand, False),
    (r"elementwise with a (scalar|second map)", _second_operand, False),
    (r"(\w+) of (\d+) bits in micro-blocks of (\w+) on (\d+) MACs", _micro_block, False),
    (r"(\w+) block", _block, True),
    (
        r"resize",
        lambda c: {**_of("resize"), "sampling": Sampling(c[0]), "shrinks": "shrinking" in c},
        False,
    ),
    (r"results with (\w+) rounding", lambda _, name: {"rounding": Rounding(name)}, True),
    (r"(\w+) of (\d+) bits with (?:an )?(output scale|scaled operands)", _scales, True),
    (
        r"an input of (\w+) with a zero point",
        lambda _, dtype: {"ifm_dtype": dtype, "ifm_bits": 16, "wide_ifm_zero_point": True},
        True,
    ),
    (
        r"a result of (\w+) with a zero point beyond 8 bits",
        lambda _, dtype: {"ofm_dtype": dtype, "wide_ofm_zero_point": True},
        True,
    ),
    (r"(\w+) with accumulators \w+", _accumulators, True),
    (r"chain after (\w+)", lambda _, unit: {**_CHAIN, **_of(unit)}, True),
    (r"chain of (\d) operations", lambda _, n: {**_CHAIN, "links": int(n) - 1}, True),
    (r"chain with (\d) of its inputs in memory", lambda _, n: {**_CHAIN, "reads": int(n)}, True),
    (
        r"chain with (\d) of its operations looked up",
        lambda _, n: {**_CHAIN, "tables": int(n)},
        True,
    ),
    (r"early start on the result before", _pair, True),
)
