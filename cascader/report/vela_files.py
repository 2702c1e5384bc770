"""Our plan in the two tables that Vela writes, with its columns and units, and in its summary."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from cascader.commands.vela.matching import Replacement
from cascader.device.memory import Memory
from cascader.program.plan_file import PartEntry
from cascader.program.steps import TABLE_BUFFER, DmaStep, NpuStep
from cascader.program.timeline import time_program
from cascader.report.sweep_table import inert

# Vela's memories: as its columns begin, as it shows them, and as its table of layers heads them.
_NUMBER = re.compile(r"-?[\d.]+(e[-+]\d+)?")
_AREAS = {
    "sram": ("SRAM", "SRAM AC"),
    "dram": ("DRAM", "DRAM AC"),
    "on_chip_flash": ("On-chip Flash", "OnFlash AC"),
    "off_chip_flash": ("Off-chip Flash", "OffFlash AC"),
}
_TRAFFIC = ("feature_map_read", "feature_map_write", "weight_read", "weight_write", "total")
_RESPELT = {
    "avg_pool2d": "AvgPool",
    "concatenate": "Concat",
    "dense": "FullyConnected",
    "max_pool2d": "MaxPool",
    "multiply": "Mul",
    "subtract": "Sub",
}
_KIB = 1024


class VelaTables:
    """`velas` is the row of Vela's own summary, which says how it calls each memory."""

    def __init__(self, result: Replacement, velas: Mapping[str, str]) -> None:
        self._result, self._plan, self._velas = result, result.plan, velas
        keys = {shown: key for key, (shown, _) in _AREAS.items()}
        maps, weights = (keys[velas[f"{kind}_storage_area"]] for kind in ("feature_map", "weights"))
        self._areas = {
            Memory.SRAM: "sram",
            Memory.FLASH: weights,
            Memory.DRAM: maps,
            Memory.IO: maps,
        }
        self._by_part: dict[int | None, Counter[str]] = defaultdict(Counter)  # under Vela's names
        self._count()
        self._parts = [part for part in self._plan.parts if part.target != "inline"]
        self.summary: dict[str, Any] = {**velas, **self._figures()}

    def summary_csv(self) -> str:
        return _csv([self.summary])

    def layers_csv(self) -> str:
        return _csv([*map(self._layer, self._parts)])

    def lines(self) -> Iterator[str]:
        """Those of Vela's report that scripts look for."""
        summary = self.summary
        yield f"Network summary for {summary['network']}"
        yield f"{'Accelerator configuration':27}{summary['accelerator_configuration']:>26}"
        yield f"{'System configuration':27}{summary['system_config']:>26}"
        yield f"{'Memory mode':27}{summary['memory_mode']:>26}"
        for key, (shown, _) in _AREAS.items():
            if used := summary[f"{key}_memory_used"]:
                yield f"{f'Total {shown} used':41}{used:12.2f} KiB"
        layers = Counter(target for _, target in {(p.layer, p.target) for p in self._parts})
        for target in ("cpu", "npu"):
            share = layers[target] / layers.total()
            yield f"{target.upper()} operators = {layers[target]} ({share:.1%})"
        yield f"{'Neural network macs':41}{summary['nn_macs']:12} MACs/batch"
        yield f"{'Total cycles':41}{summary['cycles_total']:12} cycles/batch"
        yield (
            f"By the same count Vela's result takes {self._result.velas.cycles:,} cycles; its own "
            f"estimate is {round(float(self._velas['cycles_total'])):,}."
        )

    def _count(self) -> None:
        program, device = self._plan.program, self._plan.device
        timeline = time_program(program, device)
        external = self._areas[Memory.DRAM if device.dedicated_sram else Memory.FLASH]

        def area(buffer: int) -> str:
            return self._areas[program.buffers[buffer].memory]

        for index, step in enumerate(program.steps):
            moved = []
            if isinstance(step, NpuStep):
                moved += [(step.ifm.buffer, "feature_map_read", timeline.ifm_bytes)]
                moved += [(step.ofm.buffer, "feature_map_write", timeline.write_bytes)]
                if step.ifm2:
                    moved += [(step.ifm2.buffer, "feature_map_read", timeline.ifm2_bytes)]
                if step.weights:
                    moved += [(step.weights[0].buffer, "weight_read", timeline.weight_bytes)]
            elif isinstance(step, DmaStep):
                is_constant = program.buffers[step.source.buffer].memory is Memory.FLASH
                kind = "weight" if is_constant else "feature_map"
                moved += [(step.source.buffer, f"{kind}_read", timeline.weight_bytes)]
                if step.destination.buffer != TABLE_BUFFER:
                    moved += [(step.destination.buffer, f"{kind}_write", timeline.write_bytes)]
            else:
                continue
            counts, (on_sram, outside) = self._by_part[step.part], timeline.port_cycles[index]
            for buffer, kind, sizes in moved:
                counts[f"{area(buffer)}_{kind}_bytes"] += int(sizes[index])
                counts[f"{area(buffer)}_total_bytes"] += int(sizes[index])
            counts[f"{self._areas[Memory.FLASH]}_total_bytes"] += step.command_bytes
            counts["cycles_sram_access"] += int(on_sram)
            counts[f"cycles_{external}_access"] += int(outside)
            counts["cycles_total"] += int(timeline.charged[index])
            counts["nn_macs"] += int(timeline.macs[index])
            if isinstance(step, NpuStep):
                counts["cycles_npu"] += int(timeline.charged[index])

    def _figures(self) -> dict[str, float]:
        plan, ours = self._plan, self._result.ours
        totals = sum(self._by_part.values(), Counter[str]())
        used = Counter[str]()
        for memory in (Memory.SRAM, Memory.DRAM, Memory.FLASH):
            used[self._areas[memory]] += ours.used_bytes(memory)
        seconds = plan.device.seconds(ours.cycles)
        figures: dict[str, float] = {
            "inferences_per_second": 1 / seconds,
            "inference_time": seconds,
            "passes_before_fusing": len(self._parts),
            "passes_after_fusing": len(plan.cascades),
            "total_npu_encoded_weights": plan.summary.encoded_weight_bytes,
            "nn_macs": totals["nn_macs"],
            "nn_tops": 2 * totals["nn_macs"] / seconds / 1e12,
            "cycles_npu": min(totals["cycles_npu"], ours.cycles),
            "cycles_total": ours.cycles,
        }
        for area in _AREAS:
            figures[f"{area}_memory_used"] = used[area] / _KIB
            names = (f"cycles_{area}_access", *(f"{area}_{kind}_bytes" for kind in _TRAFFIC))
            figures |= {name: totals[name] for name in names}
        return figures

    def _layer(self, part: PartEntry) -> dict[str, object]:
        plan, counts = self._plan, self._by_part[part.id]
        sram = next((c.sram_bytes for c in plan.cascades if part.id in c.parts), 0)
        cycles, macs = counts["cycles_total"], counts["nn_macs"]
        name = _RESPELT.get(part.op) or "".join(word.title() for word in part.op.split("_"))
        return {
            "Original Operator": name,
            "NNG Operator": name if part.target == "npu" else "Passthrough",
            "Target": part.target.upper(),
            "Staging Usage": sram,
            "Peak% (Staging)": _percent(sram, plan.summary.sram_bytes),
            "Op Cycles": cycles,
            "Network% (cycles)": _percent(cycles, plan.summary.cycles),
            "NPU": counts["cycles_npu"],
            **{heading: counts[f"cycles_{key}_access"] for key, (_, heading) in _AREAS.items()},
            "MAC Count": macs,
            "Network% (MAC)": _percent(macs, self.summary["nn_macs"]),
            "Util% (MAC)": _percent(macs, cycles * plan.device.npu.macs_per_cycle),
            "Name": part.name,
        }


def _percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0


def _csv(rows: list[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def without_formulas(table: bytes | str) -> bytes | str:
    """A CSV file, ours or Vela's, whose names a spreadsheet will take as text."""
    text = table if isinstance(table, str) else table.decode(errors="replace")
    rows = list(csv.reader(io.StringIO(text, newline="")))
    safe = [[cell if _NUMBER.fullmatch(cell) else inert(cell) for cell in row] for row in rows]
    if safe == rows:
        return table
    csv.writer(result := io.StringIO()).writerows(safe)
    return result.getvalue()


def gain(result: Replacement) -> str:
    """One line. Both files are measured alike, so the cycles are not Vela's own estimate."""
    ours, velas = result.ours, result.velas
    pairs = {"SRAM": (ours.used_bytes(Memory.SRAM), velas.used_bytes(Memory.SRAM))}
    if result.plan.device.dedicated_sram:
        pairs["DRAM"] = ours.used_bytes(Memory.DRAM), velas.used_bytes(Memory.DRAM)
    pairs["NPU cycles"] = ours.cycles, velas.cycles
    pairs["file size"] = len(ours.compiled.data), len(velas.compiled.data)
    changes = (
        f"{name} {new:,} ({(new - old) / max(old, 1):+.0%})" for name, (new, old) in pairs.items()
    )
    spared = (velas.cpu_operators - ours.cpu_operators).total()
    cpu = [f"{spared} fewer CPU operators"] if spared else []
    return f"Cascader against Vela: {', '.join([*changes, *cpu])}."
