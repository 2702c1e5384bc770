"""What changed between an earlier plan and this one."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import asdict
from rich.console import Group, RenderableType
from rich.text import Text

from cascader.program.plan_file import Plan
from cascader.report.tables import bullets, named_table, section, table
from cascader.report.verdict import latency_seconds
from cascader.report.wording import counted, share

_MOST_LAYERS = 6
_NOT_FLAGS = ("rewrites", "leanness")


def render_changes(old: Plan, new: Plan, columns: int, *, verbose: bool = False) -> Group:
    before, after = _figures(old), _figures(new)
    rows = [
        (name, f"{before[name]:,}", f"{after[name]:,}", change(before[name], after[name]))
        for name in before
        if before[name] or after[name]
    ]
    content: list[RenderableType] = [table(("", ">Baseline", ">Now", "Change"), rows)]
    if settings := list(_changed_settings(old, new)):
        content.append(bullets(settings))
    layers = _changed_layers(old, new, columns, None if verbose else _MOST_LAYERS)
    is_same = before == after and not settings and not layers.renderables
    aside = "no change" if is_same else ""
    return Group(section("Against the baseline", *content, aside=aside), layers)


def _figures(plan: Plan) -> dict[str, int]:
    summary = plan.summary
    return {
        "SRAM bytes": summary.sram_bytes,
        "Least SRAM": plan.frontier[0].sram_bytes,
        "Flash bytes": summary.flash_bytes,
        "DRAM bytes": summary.dram_bytes,
        "NPU cycles": summary.cycles,
        "CPU cycles": summary.cpu_cycles,
        "Microseconds": round(latency_seconds(plan) * 1e6),
        "CPU operators": len(plan.fallbacks),
    }


def change(before: int, after: int) -> Text:
    if before == after:
        return Text("none", "dim")
    relative = f" ({'+' * (after > before)}{share(after - before, before)})" if before else ""
    return Text(f"{after - before:+,}{relative}", "red" if after > before else "green")


def _device_names(plan: Plan) -> dict[str, object]:
    device = plan.device
    return {
        "device": device.name,
        "board": device.board,
        "system_config": device.system_config,
        "memory_mode": device.memory_mode,
    }


def _changed_settings(old: Plan, new: Plan) -> Iterator[str]:
    def settings(plan: Plan) -> dict[str, object]:
        read = {k: v for k, v in asdict(plan.model.options).items() if k not in _NOT_FLAGS}
        return _device_names(plan) | asdict(plan.search) | read

    if old.model.sha256 != new.model.sha256:
        yield f"The model differs from the baseline's {old.model.name}."
    if old.model.constants_sha256 != new.model.constants_sha256:
        yield "The constants differ."
    if added := [
        name for name in new.model.options.rewrites if name not in old.model.options.rewrites
    ]:
        yield f"The baseline was made without these rewrites: {', '.join(added)}."
    before, after = settings(old), settings(new)
    for name in (name for name in before if before[name] != after[name]):
        was, now = (values[name] or "off" for values in (before, after))
        yield f"{name.replace('_', '-')} was {was}, and is {now}."
    if _device_names(old) == _device_names(new) and old.device != new.device:
        yield "The device's figures differ, although its names do not."


def _layers(plan: Plan) -> tuple[Counter[str], dict[str, str]]:
    """Each layer's cycles, and where it runs."""
    cycles = Counter[str]()
    places: dict[str, str] = {}
    for part in plan.parts:
        cycles[part.layer] += part.cycles
        if part.target != "inline" or part.layer not in places:
            places[part.layer] = part.target
    return cycles, places


def _changed_layers(old: Plan, new: Plan, columns: int, most: int | None) -> Group:
    (before, old_places), (after, new_places) = _layers(old), _layers(new)
    everyone = list(new_places | old_places)

    def move(layer: str) -> str:
        was, now = old_places.get(layer), new_places.get(layer)
        return "" if was == now else "new" if not was else "gone" if not now else f"{was} to {now}"

    changed = [layer for layer in everyone if before[layer] != after[layer] or move(layer)]
    shown = sorted(changed, key=lambda layer: -abs(after[layer] - before[layer]))[:most]
    if not shown:
        return Group()
    cells = {
        "Name": shown,
        ">Baseline": [f"{before[layer]:,}" for layer in shown],
        ">Now": [f"{after[layer]:,}" for layer in shown],
        ">Change": [f"{after[layer] - before[layer]:+,}" for layer in shown],
        "": [move(layer) for layer in shown],
    }
    aside = f"{counted(len(changed), 'layer')} changed, greatest first"
    return section("Cycles by layer", named_table(cells, columns, everyone), aside=aside)
