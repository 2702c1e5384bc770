"""What Vela puts on the NPU and we do not, and our encoded weights against its.

    python -m benchmarks.coverage [--device NAME] [--models MODELS [--peers peers.json]]

Without --models it tries a small model of each operator, in each integer type.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from cascader.commands.comparing import compile_with_vela
from cascader.commands.planning import Planner
from cascader.device.config import as_device
from cascader.device.families import Capability
from cascader.errors import CascaderError
from cascader.frontends.loader import load_graph
from cascader.graph.part import CpuPart
from cascader.operators.tflite_names import OPERATORS
from cascader.options import ReadOptions
from tests.support.on_npu import DTYPES
from tests.support.operator_cases import CASES
from tests.support.tflite_models import ModelBuilder
from tests.support.u85_cases import every_case


def operators(data):
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    codes = (model.operatorCodes[each.opcodeIndex] for each in model.subgraphs[0].operators or ())
    return [OPERATORS[max(code.builtinCode, code.deprecatedBuiltinCode)] for code in codes]


def gaps(path, device):
    """Our CPU Parts, if there are more of their operator than Vela leaves to the CPU."""
    graph, names = load_graph(path, device, ReadOptions()), operators(path.read_bytes())
    on_cpu = [part for part in graph.part_order if isinstance(part, CpuPart)]
    ours = Counter(names[part.source] for part in on_cpu if part.source is not None)
    try:
        excess = ours and ours - Counter(operators(compile_with_vela(path, device, "size").data))
    except CascaderError:  # Vela fails, or accelerates nothing
        return []
    return [p for p in on_cpu if p.source is not None and names[p.source] in excess]


def samples(folder, device):
    cases = [(name, dtype, case) for (name, case), dtype in product(CASES.items(), DTYPES)]
    if device.npu.can(Capability.LOGIC):
        cases += every_case(DTYPES)
    for name, dtype, case in cases:
        model = ModelBuilder(dtype)
        yield f"{name}, {dtype}", model.save(folder / "model.tflite", case(model))


def report_gaps(models, device):
    counts = Counter()
    for name, path in models:
        try:
            found = gaps(path, device)
        except CascaderError as error:
            print(f"{name}: {error}")
            continue
        counts[bool(found)] += 1
        for reason in dict.fromkeys(f"{part.op}: {part.reason}" for part in found):
            print(f"{name}: {reason}", flush=True)
    print(f"In {counts[True]} of {counts.total()} models, Vela accelerates what we do not.")
    return counts[True]


def report_weights(models, device, peers):
    print("\nEncoded weights of the fastest plan, against Vela's for Performance and for Size")
    for name, path in models:
        if vela := peers.get(name, {}).get("vela", {}).get(device.name):
            ours = Planner(path, device).choose().summary.encoded_weight_bytes
            theirs = (vela[goal]["encoded_weight_bytes"] for goal in ("performance", "size"))
            ratios = "".join(f"{ours / max(each, 1) - 1:+9.1%}" for each in theirs)
            print(f"{name:28}{ours:11,}{ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="ethos-u55-256")
    parser.add_argument("--models", type=Path)
    parser.add_argument("--peers", type=Path, help="Vela's figures for those models")
    arguments = parser.parse_args()
    device = as_device(arguments.device)
    if not arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            return bool(report_gaps(samples(Path(folder), device), device))
    models = [(path.stem, path) for path in sorted(arguments.models.glob("*.tflite"))]
    missed = report_gaps(models, device)
    if arguments.peers:
        report_weights(models, device, json.loads(arguments.peers.read_bytes()))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
