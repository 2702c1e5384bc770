"""Collects the combinations of settings in Vela's streams, as the set that we keep within.

    python -m benchmarks.proven [--family u55|u85] [--only TEXT] [--cache FOLDER]

It compiles each model of `benchmarks.drawing` and writes the back end's `proven.tsv`. With --only
it takes the models whose names hold that text, and adds to the file.
"""

import argparse
import hashlib
import multiprocessing
import os
import tempfile
from pathlib import Path

from ethosu.vela import vela

from benchmarks.drawing import drawings
from benchmarks.drawing_u85 import u85_drawings
from cascader.backends.proven import combinations_by_step, evidence_path, hardware_of
from cascader.containers.formats import parse_compiled
from cascader.device.catalogue import load_npu
from cascader.device.config import as_device
from cascader.errors import InputError
from tests.support.tflite_models import Handle, ModelBuilder
from tests.support.tosa_cases import sample_of

NPUS = {
    "u55": ("ethos-u55-256", "ethos-u65-256", "ethos-u65-512"),
    "u85": tuple(f"ethos-u85-{macs}" for macs in (256, 128, 512, 1024, 2048)),
}
RAW = "--output-format=raw"
TIMEOUT_SECONDS = 120


def _run_quietly(arguments):
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(silence, stream)
    vela.main(arguments)


def compiled_by_vela(data, npu, flags, cache):
    """Empty if Vela fails. It runs in a fork, which spares its imports and contains its crashes."""
    kept = cache / hashlib.sha1(repr((npu, flags)).encode() + data).hexdigest()
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model.tosa" if data[4:8] == b"TOSA" else "model.tflite")
            result = Path(folder, "model_vela.npz" if RAW in flags else "model_vela.tflite")
            model.write_bytes(data)
            arguments = [str(model), f"--accelerator-config={npu}", f"--output-dir={folder}"]
            fork = multiprocessing.get_context("fork").Process
            process = fork(target=_run_quietly, args=([*arguments, *flags],))
            process.start()
            process.join(TIMEOUT_SECONDS)
            process.kill()
            kept.write_bytes(
                result.read_bytes() if process.exitcode == 0 and result.exists() else b""
            )
    return kept.read_bytes()


def model_of(drawing):
    if drawing.is_tosa:
        return sample_of(drawing.build, drawing.dtype).data
    model = ModelBuilder(drawing.dtype)
    outputs = drawing.build(model)
    return model.build(*([outputs] if isinstance(outputs, Handle) else outputs))


def combinations_in(compiled):
    try:
        model = parse_compiled(compiled, "Vela's output")
    except InputError:  # Vela failed, or left the whole model to the CPU
        return set()
    return {each for _, each in combinations_by_step(load_npu(model.npu), model.program)}


def read_evidence(path):
    rows = (line.split("\t") for line in path.read_text(encoding="utf-8").splitlines())
    return {combination: (set(seen.split()), model) for combination, seen, model in rows}


def write_evidence(path, evidence):
    rows = sorted((key, " ".join(sorted(seen)), model) for key, (seen, model) in evidence.items())
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")


def collect(evidence, only, npus, cache):
    """The model named for a combination draws it on the first of `npus` that has it."""
    models = {}
    for npu in npus:
        chosen = u85_drawings(npu is npus[0]) if npu.family == "u85" else drawings()
        for each in (each for each in chosen if only in each.name):
            key = f"{each.name}, {each.dtype}", each.flags
            models[key] = models.get(key) or model_of(each)
            for found in combinations_in(
                compiled_by_vela(models[key], npu.name, each.flags, cache)
            ):
                evidence.setdefault(found, (set(), key[0]))[0].add(hardware_of(npu))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--family", choices=NPUS, default="u55")
    parser.add_argument("--only", default="")
    parser.add_argument("--cache", type=Path, help="keeps Vela's outputs between runs")
    arguments = parser.parse_args()
    npus = [as_device(name).npu for name in NPUS[arguments.family]]
    path = evidence_path(npus[0].family)
    before = read_evidence(path) if path.exists() else {}
    evidence = read_evidence(path) if before and arguments.only else {}
    with tempfile.TemporaryDirectory() as folder:
        cache = arguments.cache or Path(folder)
        cache.mkdir(parents=True, exist_ok=True)
        collect(evidence, arguments.only, npus, cache)
    write_evidence(path, evidence)
    for sign, changed in (("+", evidence.keys() - before), ("-", before.keys() - evidence)):
        print(*(f"{sign} {combination}\n" for combination in sorted(changed)), sep="", end="")
    print(f"{len(evidence)} combinations in {path}")


if __name__ == "__main__":
    main()
