"""Several models in one SRAM: the load beside the simple layouts, the time, and the C.

    python -m benchmarks.application MODELS [--only doorbell|enumeration|interleaving]

The doorbell is four public models on a Himax WE2. The enumeration lowers every schedule of three
small models with every set of residents, and tries every way to interrupt.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cascader
from benchmarks.common import heading, row
from cascader.application.file import Application, read_application
from cascader.application.response import NEVER
from cascader.commands.applications.assembly import assembled
from cascader.commands.applications.menus import Menu, MenuItem, Planned, menus_of
from cascader.commands.applications.planning import ApplicationPlanner
from cascader.limits import Limits

LEAST_GAIN = 0.15  # of the load, against the better simple layout, in the doorbell's own budget
MOST_TIME = 2.0  # of that of the models' own plans with resident weights
MOST_EXCESS = 1.02  # of the load that the enumeration finds
DOORBELL = """
board = "himax-we2"
sram = "512KiB"
[models]
wake = { file = "MODELS/mlperf_streaming_ww.tflite", rate_hz = 50, deadline = "5ms" }
person = { file = "MODELS/tflm_person_detect.tflite", rate_hz = 10 }
face = { file = "MODELS/blazeface.tflite", rate_hz = 2, integer_io = true }
parcel = { file = "MODELS/mobilenet_v2_035_160.tflite", rate_hz = 2 }
"""
SMALL = """
board = "himax-we2"
[models]
wake = { file = "wake.tflite", rate_hz = 400, deadline = "DEADLINE" }
person = { file = "person.tflite", rate_hz = 100 }
parcel = { file = "parcel.tflite", rate_hz = 40 }
"""
BUDGETS_KIB = (128, 144, 192, 256, 320, 384, 512, 768, 1024, 2048)


def doorbell(path: Path) -> bool:
    application = read_application(path)
    start = time.process_time()
    for each in application.members:
        options = {"resident_weights": True, "integer_io": each.read.integer_io}
        cascader.plan(each.file, board="himax-we2", sram="512KiB", **options)
    middle = time.process_time()
    _forget()
    planner = ApplicationPlanner(application, application.settled_device())
    own = planner.choose(application.limits, "performance")
    ratio = (time.process_time() - middle) / (middle - start)
    print(f"\nCPU time: {middle - start:.1f} s apart, and {ratio:.2f} times that together.")
    heading("SRAM, KiB", "Load, %", "One arena, %", "An arena each, %")
    is_never_worse = True
    for budget in BUDGETS_KIB:
        plan = planner.choose(Limits(sram_bytes=budget << 10), "performance")
        simple = plan.one_arena, plan.an_arena_each
        cells = (f"{100 * s.npu_load:.2f}{' (late)' * bool(s.late)}" if s else "" for s in simple)
        row(budget, 100 * plan.summary.npu_load, *cells)
        is_never_worse &= all(
            plan.summary.npu_load <= s.npu_load for s in simple if s and not s.late
        )
    better = min(each.npu_load for each in (own.one_arena, own.an_arena_each) if each)
    print(f"\nIn 512 KiB it is {1 - own.summary.npu_load / better:.1%} below the better layout.")
    return (
        is_never_worse and ratio <= MOST_TIME and own.summary.npu_load <= better * (1 - LEAST_GAIN)
    )


def _forget() -> None:
    """What the first searches left in caches would flatter the second."""
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("cascader") else ():
            if hasattr(value, "cache_clear") and not isinstance(value, type):
                value.cache_clear()


def enumeration(folder: Path) -> bool:
    from tests.support.applications import write_application
    from tests.support.tflite_models import ModelBuilder

    def sample(size: int, *depths: int) -> tuple[ModelBuilder, list[object]]:
        model = ModelBuilder()
        x = model.input((1, size, size, 3))
        for index, depth in enumerate(depths):
            x = model.conv(x, depth, kernel=3 - 2 * (index % 2), stride=1 + (index != 1))
        return model, [x]

    samples = {"wake": sample(8, 8, 32), "person": sample(24, 16, 32, 8)}
    samples["parcel"] = sample(32, 16, 48, 16)
    heading(
        "Deadline", "Budgets", "Within 2%", "Mean load, of the enumeration's", "Worst", "Least SRAM"
    )
    worst = 0.0
    for deadline in ("2.5ms", "0.25ms"):
        path = write_application(folder, SMALL.replace("DEADLINE", deadline), **samples)
        application = read_application(path)
        planner = ApplicationPlanner(application, application.settled_device())
        best = _enumerated(application)
        ratios = []
        for sram_bytes, load in best[:: max(len(best) // 12, 1)]:
            try:
                plan = planner.choose(Limits(sram_bytes=sram_bytes), "performance", explains=False)
                ratios.append(plan.summary.npu_load / load)
            except cascader.LimitError:
                pass  # the least SRAM has a column of its own
        least = planner.choose(Limits(), "size").summary.sram_bytes / best[0][0]
        figures = sum(ratios) / len(ratios), max(ratios), least
        row(
            deadline,
            len(ratios),
            sum(each <= MOST_EXCESS for each in ratios),
            *(f"{each:.3f}" for each in figures),
        )
        worst = max(worst, *figures)
    return worst <= MOST_EXCESS


def _enumerated(application: Application) -> list[tuple[int, float]]:
    """SRAM rising and load falling. Nothing is estimated, and only the urgent model interrupts."""
    menus = menus_of(application, application.settled_device())
    members, found = application.members, []
    for with_commands in (False, True):
        for models in itertools.product(*(_every_plan(menu, with_commands) for menu in menus)):
            whole = assembled(members, models, [()] * len(models))
            found.append((whole.sram_bytes, whole.load, whole))
    best: list[tuple[int, float]] = []
    for sram_bytes, load, whole in sorted(found, key=lambda each: each[:2]):
        if any(size <= sram_bytes and least <= load for size, least in best):
            continue
        spare = whole.turns[0].deadline - whole.turns[0].cycles
        victims = {n for n in (1, 2) if whole.turns[n].cycles > spare}
        cut = [
            menu.cut(model, spare if n in victims else NEVER)
            for n, (menu, model) in enumerate(zip(menus, whole.models, strict=True))
        ]
        if spare > 0 and all(cut) and not (real := assembled(members, cut, [victims, (), ()])).late:
            best.append((real.sram_bytes, real.load))
    return [
        a for a in sorted(best) if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in best)
    ]


def _every_plan(menu: Menu, with_commands: bool) -> list[Planned]:
    def figures(each: Planned) -> tuple[int, int, int]:
        return each.lodger.scratch_bytes, each.lodger.kept_bytes, each.plan.summary.cycles

    def every() -> Iterator[Planned]:
        for offer in menu.offers:
            for taken in itertools.product((False, True), repeat=len(offer.gains)):
                yield menu.planned(
                    MenuItem(None, offer, (*itertools.compress(offer.gains, taken),))
                )

    plans = {figures(e): e for e in every() if e.plan.has_resident_commands == with_commands}
    return [
        plan
        for own, plan in plans.items()
        if not any(other != own and all(map(int.__le__, other, own)) for other in plans)
    ]


def interleaving(path: Path) -> bool:
    """1,000 steps in the real TFLite Micro's company. A wrong output is an AssertionError."""
    from tests.support.applications import Product

    folder, members = path.parent, read_application(path).members
    cascader.compile(path, output=folder / "app.c", json=folder / "app.json")
    plan = json.loads((folder / "app.json").read_bytes())
    originals = {each.name: Path(each.file) for each in members}
    originals["face"] = _with_integer_ends(originals["face"], folder)
    with Product(folder, plan, originals) as product:
        product.interleave(1000, {each.name: each.rate_hz**0.7 for each in members})
    print(f"\nTurns with TFLite Micro's outputs: {product.finished}")
    return all(product.finished.values())


def _with_integer_ends(model: Path, folder: Path) -> Path:
    """Without the QUANTIZE and DEQUANTIZE that `integer_io` drops."""
    from ai_edge_litert import schema_py_generated as schema

    from cascader.frontends.tflite.editing import pack

    whole = schema.ModelT.InitFromPackedBuf(model.read_bytes(), 0)
    graph = whole.subgraphs[0]
    firsts = {op.inputs[0]: op for op in graph.operators if op.inputs[0] in graph.inputs}
    lasts = {op.outputs[0]: op for op in graph.operators if op.outputs[0] in graph.outputs}
    graph.inputs = [firsts[index].outputs[0] for index in graph.inputs]
    graph.outputs = [lasts[index].inputs[0] for index in graph.outputs]
    graph.operators = [
        op for op in graph.operators if op not in (*firsts.values(), *lasts.values())
    ]
    (folder / model.name).write_bytes(pack(whole))
    return folder / model.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", choices=["doorbell", "enumeration", "interleaving"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "doorbell.toml"
        path.write_text(DOORBELL.replace("MODELS", arguments.models.resolve().as_posix()))
        parts = {doorbell: path, enumeration: path.parent, interleaving: path}
        met = [
            part(given) for part, given in parts.items() if arguments.only in (None, part.__name__)
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
