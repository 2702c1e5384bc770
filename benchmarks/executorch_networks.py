"""Takes networks through real ExecuTorch with CascaderPartitioner, and checks each .pte.

    pip install executorch '.[tosa]' pytest
    python -m benchmarks.executorch_networks [--target ethos-u55-128] [--wide] [NAME ...]

Each delegate is taken out of the finished file by ExecuTorch's own reader, run in the checker's
machine as the runtime would run it, and compared with the TOSA reference model on the TOSA that
ExecuTorch saved. Vela compiles the same TOSA. The partitioner has its default arguments, and no
delegate may take more scratch or cycles than Vela's. One that is Vela's own is counted as a miss.
So is a file that holds more around its delegates than the partitioner set aside.
"""

import argparse
import contextlib
import gc
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import tosa_reference_model
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary

from benchmarks.torch_networks import NETWORKS, ONLY_U85, quantised
from benchmarks.tosa_samples import SYSTEMS, by_vela
from cascader.commands.inspecting import inspect_compiled
from cascader.containers.formats import parse_compiled
from cascader.containers.raw import delegate, npz, pte
from cascader.device.config import EthosuDeviceConfig
from cascader.executorch import CascaderPartitioner
from cascader.frontends.tosa.model import read_tosa_model
from tests.support.raw_runtime import run_call
from tests.test_docs import blocks


def exported(network, target, wide, folder):
    """The .pte, and the partitioner's bound on its envelope. Each TOSA is left in `folder`."""
    spec = EthosUCompileSpec(target)
    spec.dump_intermediate_artifacts_to(folder)
    partitioner = CascaderPartitioner(spec)
    edge = to_edge_transform_and_lower(
        quantised(network, spec, wide),
        partitioner=[partitioner],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    return edge.to_executorch().buffer, partitioner._delegator._envelope_bytes


def delegates_of(data):
    program = deserialize_pte_binary(data).program
    entries = program.execution_plan[0].delegates
    assert {entry.id for entry in entries} == {"EthosUBackend"}
    found = [bytes(program.backend_delegate_data[each.processed.index].data) for each in entries]
    assert found == pte.read_program(data).delegates
    return [*map(delegate.unpack, found)]


def reproduces(call, path, vocabulary=None):
    """Whether the delegate gives the reference's outputs for this TOSA, on three inputs."""
    model = read_tosa_model(path)
    ports = [model.tensors[index] for index in model.inputs]
    if [np.prod(port.shape) for port in ports] != [np.prod(each.shape) for each in call.inputs]:
        return False
    random = np.random.default_rng(0)
    for spread in (4, 8, 16):
        inputs = [
            random.normal(0, np.iinfo(p.type).max / spread, p.shape).astype(p.type) for p in ports
        ]
        inputs = [each % vocabulary for each in inputs] if vocabulary else inputs
        wanted, status = tosa_reference_model.run(model.data, inputs)
        assert status == tosa_reference_model.GraphStatus.TOSA_VALID, status
        assert all(len(np.unique(each)) > 2 for each in wanted), "the outputs show nothing"
        if run_call(call, inputs) != [each.tobytes() for each in wanted]:
            return False
    return True


def figures(call, target):
    """Its scratch, and its cycles by our model."""
    system, mode = SYSTEMS[target]
    device = EthosuDeviceConfig(target, system_config=system, memory_mode=mode).device
    compiled = parse_compiled(delegate.pack(call), "The delegate")
    return call.arena_bytes, inspect_compiled(compiled, device).summary.cycles


def check(name, target, wide):
    network, ours, velas, is_exact, by_us = NETWORKS[name], [], [], True, 0
    with tempfile.TemporaryDirectory() as folder:
        data, bound = exported(network, target, wide, folder)
        calls, files = delegates_of(data), sorted(Path(folder).glob("output_*.tosa"))
        for call in calls:
            vocabulary = getattr(network, "vocabulary", None)
            path = next((each for each in files if reproduces(call, each, vocabulary)), None)
            if path is None:
                is_exact = False
                continue
            rival = npz.unpack(by_vela(path, target, "Performance", path.parent))[0]
            by_us += rival.payload != call.payload
            ours.append(figures(call, target))
            velas.append(figures(rival, target))
    on_cpu = {op for op in pte.read_program(data).other_operators if "quantize" not in op}
    envelope = len(data) - sum(call.stored_bytes for call in calls)
    print(
        f"RESULT {name} on {target}: {'exact' if is_exact else 'WRONG'}, {by_us} of {len(calls)}"
        f" delegates ours, scratch and cycles {ours} (Vela {velas}), constants and commands"
        f" {len(data) - envelope:,}, the rest of the file {envelope:,} (at most {bound:,})",
        *sorted(on_cpu),
        flush=True,
    )
    is_ahead = by_us == len(calls) and np.all(np.less_equal(ours, velas))
    return is_exact and is_ahead and envelope <= bound


def check_example():
    """Runs the export script of docs/pytorch.md as it is printed there."""
    page = Path(__file__).parent.parent / "docs" / "pytorch.md"
    [script] = (body for _, title, body, _ in blocks(page) if title == "export.py")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(compile(script, page, "exec"), {"__name__": "__main__"})
        [call], [path] = (
            delegates_of(Path("model.pte").read_bytes()),
            Path("tosa").glob("output_*.tosa"),
        )
        is_exact = reproduces(call, path)
    verdict = "exact" if is_exact else "WRONG"
    print(f"RESULT the docs' example: {verdict}, scratch {call.arena_bytes:,}")
    return is_exact


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NETWORKS))
    parser.add_argument("--target", action="append", choices=SYSTEMS)
    parser.add_argument("--wide", action="store_true", help="quantise as 16x8")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    gc.freeze()  # or the collector walks all of PyTorch over and over
    results = [
        check(name, target, arguments.wide)
        for target in arguments.target or SYSTEMS
        for name in arguments.names or NETWORKS
        if "u85" in target or name not in ONLY_U85
    ]
    return not all(results if arguments.names else [*results, check_example()])


if __name__ == "__main__":
    sys.exit(main())
