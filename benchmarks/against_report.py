"""Wherever Vela runs an operator on the NPU and is exact, so must we.

    python -m benchmarks.against_report tflite|tosa [--models 1200] [--first 0] [--only CODE]

Each model is drawn from its seed, and goes to the U55, the U65 or the U85. Our Parts are evaluated
against the reference, and one model in nineteen is also planned, compiled and verified, as is each
with state, a loop or a condition. Where we decline, Vela compiles the model and its file is
verified. It exits with 1 on a wrong result, and on a gap that docs/operators.md does not list.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter
from importlib import import_module
from pathlib import Path

import numpy as np

import cascader
from benchmarks import drawn_flow, drawn_tflite, drawn_tosa
from benchmarks.coverage import operators
from benchmarks.proven import RAW, compiled_by_vela
from cascader.checker.arenas import Fault
from cascader.checker.expectations import Expectations
from cascader.checker.plan_proof import trial_of
from cascader.commands.compiling import compile_plan
from cascader.containers.raw import npz
from cascader.device.config import as_device
from cascader.frontends.loader import front_end_of
from cascader.frontends.tflite.model import decode_model
from cascader.graph.part import CpuPart
from cascader.operators.tflite_names import op_of
from cascader.options import ReadOptions
from tests.support.in_micro import runs_as_the_original
from tests.support.raw_runtime import run_call

DEVICES = ("ethos-u55-128", "ethos-u85-256", "ethos-u65-256", "ethos-u85-512")
_PAGE = Path(__file__).parents[1] / "docs" / "operators.md"


def listed_reasons():
    """The refusals in the page's table of what Vela takes and we do not."""
    table = _PAGE.read_text(encoding="utf-8").partition("## Beside Vela")[2].partition("\n## ")[0]
    return re.findall(r'^\|[^|]+\| "([^"]+)"', table, re.MULTILINE)


def ours(path, device, sample, compiles):
    """Why the NPU does not run it all, or None. Raises VerificationError on a wrong result."""
    subject = front_end_of(path, device, ReadOptions(exact_only=True))
    try:
        graph = subject.graph
    except cascader.InputError as refusal:
        return str(refusal).partition("): ")[2].partition("\n")[0] or str(refusal)
    if on_cpu := [part for part in graph.part_order if isinstance(part, CpuPart)]:
        return min(on_cpu, key=lambda part: part.op == "call_once").reason
    random = np.random.default_rng(0)
    if sample:
        inputs = dict(zip(graph.input_tensors, sample.inputs, strict=True))
        reference = dict(zip(graph.output_tensors, sample.outputs, strict=True))
    else:
        inputs, reference, *_ = trial_of(subject, random)
    if not reference:
        return "no reference"
    found = Expectations(graph, inputs, reference, random).differences.values()
    if any(each.greatest for each in found):
        raise cascader.VerificationError(f"It differs from the reference: {[*found]}")
    if compiles:
        data = cascader.compile(path, device).data
        if sample and not is_exact_on(sample, data):
            raise cascader.VerificationError("Its commands give other results on the sample.")
    return None


def is_exact_on(sample, data):
    return run_call(npz.unpack(data)[0], sample.inputs) == [x.tobytes() for x in sample.outputs]


def is_exact_from_vela(path, device, code, sample):
    """A .tosa file is judged on its sample, since noise is no valid shift or index."""
    flags, compiled = (RAW,) if sample else (), path.with_name("vela.tflite")
    data = compiled_by_vela(path.read_bytes(), device.name, flags, path.parent)
    try:
        if sample and data:
            return is_exact_on(sample, data)
        if not data or code in operators(data):
            return False
        compiled.write_bytes(data)
        found = cascader.verify(path, compiled, allow_unproven=True)
        # If only its own file cannot be run, it has the benefit of the doubt.
        return found.bit_exact or "the compiled model's" in (found.refusal or "")
    except (cascader.CascaderError, Fault) as error:
        return "can time but not replay" in str(error)


def outcome_of_subgraphs(path, device, listed, about):
    """Ours runs in TFLite Micro too. Vela's files seldom do, so they count even when wrong."""
    plan = cascader.plan(path, device)
    if not (compiled := compile_plan(path, plan)).verification.bit_exact:
        return "no reference", None
    runs_as_the_original(path, plan)
    data = compiled_by_vela(path.read_bytes(), device.name, (), path.parent)
    if not data:
        return "exact on the NPU, and Vela fails", None
    ours, velas = (
        Counter(each.code for each in decode_model(file).whole.operators if not each.custom_code)
        for file in (compiled.data, data)
    )
    if not ours - velas:
        return "exact on the NPU", None
    ops = {"while", "if", *map(op_of, ours - velas)}
    reasons = [part.reason for part in plan.fallbacks if part.op in ops]
    if any(words in reason for words in listed for reason in reasons):
        return "listed exceptions", None
    return "gaps", f"{about}: {dict(ours - velas)}: {reasons}"


def outcome(form, seed, folder, listed, compiles):
    """Its kind, and what to print of it."""
    module = drawn_tosa if form == "tosa" else drawn_tflite
    device = as_device(DEVICES[seed // len(module.OPERATORS) % len(DEVICES)])
    code, model = module.drawn(seed)
    path, sample = folder / f"model.{form}", model if form == "tosa" else None
    path.write_bytes(sample.data if sample else model)
    about = f"seed {seed}, {code} on {device.name}"
    try:
        if code in drawn_flow.CODES and not sample:
            return outcome_of_subgraphs(path, device, listed, about)
        is_whole = code in drawn_tflite.STATEFUL or code in drawn_flow.CODES
        reason = ours(path, device, sample, compiles or is_whole)
    except Exception as error:
        return "wrong", f"{about}: {error!r:.300}"
    if reason in (None, "no reference"):
        return reason or "exact on the NPU", None
    if not is_exact_from_vela(path, device, code, sample):
        return "declined, and Vela declines or is not exact", None
    is_listed = any(words in reason for words in listed)
    return ("listed exceptions", None) if is_listed else ("gaps", f"{about}: {reason}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("form", choices=("tflite", "tosa"))
    parser.add_argument("--models", type=int, default=1200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", nargs="+", metavar="CODE", help="skip the other operators")
    parser.add_argument("--compile-every", type=int, default=19, metavar="N")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    import_module("ai_edge_litert.interpreter")  # once, and not in each child that runs it
    table = (drawn_tosa if arguments.form == "tosa" else drawn_tflite).OPERATORS
    counts, listed = Counter(), listed_reasons()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.first, arguments.first + arguments.models):
            if not arguments.only or table[seed % len(table)][0] in arguments.only:
                compiles = seed % arguments.compile_every == 0
                kind, line = outcome(arguments.form, seed, Path(folder), listed, compiles)
                counts[kind] += 1
                if line:
                    print(f"{kind}: {line}", flush=True)
    print("; ".join(f"{count:,} {kind}" for kind, count in counts.most_common()))
    return int(bool(counts["wrong"] or counts["gaps"]))


if __name__ == "__main__":
    sys.exit(main())
