"""Sizes, times and shapes as people type them. Anything else is a ValueError."""

import re
from fractions import Fraction

NamedShape = tuple[str, tuple[int, ...]]

_NUMBER = r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})"


def size_bytes(value: object) -> int:
    """K, KB and KiB all mean 1024, as in datasheets."""
    text = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", str(value).strip().lower())
    if re.fullmatch(r"0x[0-9a-f]{1,12}", text):
        return int(text, 16)
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmg])i?)?(?:b|bytes?)?", text)
    if not match or (not match[2] and "." in text):
        raise ValueError(f"{value!r} is not a size such as 262144, 256KiB or 1.5M.")
    return int(Fraction(match[1]) * 1024 ** " kmg".index(match[2] or " "))


def seconds(value: object) -> float:
    """A bare number is in milliseconds."""
    if isinstance(value, float) and value >= 0:  # which may print with an exponent
        return value / 1000
    # Case folding turns the micro sign into the Greek letter.
    match = re.fullmatch(_NUMBER + r"\s*(s|ms|[uμ]s)?", str(value).strip().casefold())
    if not match:
        raise ValueError(f"{value!r} is not a time such as 33ms, 500us or 1.5s.")
    return float(Fraction(match[1]) / {"s": 1, "ms": 1000, None: 1000}.get(match[2], 10**6))


def named_shape(value: object) -> NamedShape:
    name, _, shape = str(value).rpartition("=")
    extents = [extent.strip() for extent in re.split("[,x]", shape.strip("[]() ,"))]
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}", extent) for extent in extents):
        raise ValueError(f"{value!r} is not a shape such as 1,96,96,3 or image=1,96,96,3.")
    return name, tuple(map(int, extents))


def comma_separated(values: tuple[str, ...]) -> tuple[str, ...]:
    words = (word.strip() for value in values for word in value.split(","))
    return tuple(dict.fromkeys(filter(None, words)))
