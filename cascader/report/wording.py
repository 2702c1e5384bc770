"""Numbers and users' names as text."""

from collections.abc import Iterable

from cascader.names import printable as printable


def size(size_bytes: float) -> str:
    if abs(size_bytes) < 1024:
        return f"{size_bytes:.0f} B"
    if abs(size_bytes) < 1024**2:
        return f"{round(size_bytes / 1024, 1):g} KiB"
    return f"{round(size_bytes / 1024**2, 2):.10g} MiB"


def duration(seconds: float) -> str:
    milliseconds = seconds * 1e3
    decimals = 3 if abs(milliseconds) < 1 else 2 if abs(milliseconds) < 100 else 1
    return f"{milliseconds:,.{decimals}f} ms"


def frequency(hertz: float) -> str:
    return f"{hertz / 1e9:g} GHz" if hertz >= 1e9 else f"{hertz / 1e6:g} MHz"


def share(part: float, whole: float) -> str:
    fraction = part / whole if whole else 0
    return f"{fraction:.1%}" if 0 < abs(fraction) < 0.1 else f"{fraction:.0%}"


def dims(shape: Iterable[int] | None) -> str:
    return "" if shape is None else "x".join(map(str, shape)) or "scalar"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def compact(count: int) -> str:
    """Three digits and a decimal prefix: 1.25M."""
    if count < 10_000:
        return str(count)
    rounded = float(f"{count:.3g}")
    power = min(4, (len(str(int(rounded))) - 1) // 3)
    return f"{rounded / 1000**power:g}{' kMGT'[power]}"


def id_ranges(ids: Iterable[int]) -> str:
    """Such as 0-4,7. The middle of a long list is left out."""
    runs: list[list[int]] = []
    for each in sorted(ids):
        if runs and runs[-1][1] == each - 1:
            runs[-1][1] = each
        else:
            runs.append([each, each])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ",".join(texts if len(texts) <= 3 else [texts[0], "…", texts[-1]])


def weights_place(mode: str | None) -> str:
    """Reports call weights resident only if they stay between runs, which a plan calls `kept`."""
    return {"resident": "buffered", "kept": "resident"}.get(mode or "", mode or "")
