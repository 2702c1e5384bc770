"""Runs a TE graph with TVM, as the reference against which plans are verified.

The graph runs as written, except that an index outside its tensor is clamped and an integer
divisor of 0 is 1: generated code checks neither, and the model may be a stranger's.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray
from tvm import te, tirx

from cascader.errors import InputError, VerificationError
from cascader.frontends.te.constants import Constants
from cascader.frontends.te.graph import constants_of, ends_of
from cascader.frontends.te.limits import MOST_REFERENCE_TERMS
from cascader.frontends.te.trial import silenced
from cascader.isolation import Allowance
from cascader.matchers.stages import Key, key_of, shape_of, tensors_in_order

Array = NDArray[Any]

_STAGES_AT_ONCE = 64  # compiling takes more than linear time
_SMALL_WEIGHT, _SMALL_SHIFT = 16, 7
_SECONDS_TO_START, _SECONDS_PER_STAGE, _TERMS_PER_SECOND = 20, 0.5, 5e7  # each is generous
_COMPILER_BYTES = 2 << 30


def allowance_for(te_graph: Any) -> Allowance:
    """What running the graph may take. Refuses one that would take too long."""
    given, outputs = ends_of(te_graph)
    tensors = tensors_in_order(outputs, given)
    elements = [math.prod(shape_of(tensor)) for tensor in tensors]
    terms = [
        count * math.prod(int(axis.dom.extent) for axis in getattr(tensor.op, "reduce_axis", ()))
        for tensor, count in zip(tensors, elements, strict=True)
    ]
    if sum(terms) > MOST_REFERENCE_TERMS:
        longest = tensors[terms.index(max(terms))].op.name
        raise InputError(
            f"The model is too large to verify: TVM would compute {sum(terms):,} terms, most of "
            f"them in {longest!r}, and the limit is {MOST_REFERENCE_TERMS:,}. Verify it with "
            "smaller tensors or shorter reductions."
        )
    seconds = _SECONDS_TO_START + _SECONDS_PER_STAGE * len(tensors) + sum(terms) / _TERMS_PER_SECOND
    return Allowance(seconds, _COMPILER_BYTES + 16 * sum(elements))


def fill_constants(te_graph: Any, const_dict: Mapping[Any, Any], seed: int) -> Constants:
    """Every constant, with seeded random values for those that have none."""
    inputs, random = ends_of(te_graph)[0], np.random.default_rng(seed)
    return {
        index: _random_like(inputs[index], random) if values is None else values
        for index, values in sorted(constants_of(te_graph, const_dict).items())
    }


def _random_like(tensor: Any, random: np.random.Generator) -> Array:
    """Small, so that results seldom saturate. A wide integer must also do as a shift or a scale."""
    shape, dtype = shape_of(tensor), np.dtype(str(tensor.dtype))
    if dtype.kind == "f":
        return np.asarray(random.uniform(0.001, 0.01, shape), dtype)
    if dtype.itemsize > 2:
        return np.asarray(random.integers(1, _SMALL_SHIFT, shape, endpoint=True), dtype)
    middle = 128 if dtype == "uint8" else 0
    return np.asarray(random.integers(-_SMALL_WEIGHT, _SMALL_WEIGHT, shape) + middle).astype(dtype)


def run_te(
    te_graph: Any,
    const_dict: Mapping[Any, Any],
    sources: Sequence[int],
    inputs: Mapping[int, Array],
) -> dict[int, Array]:
    """The value of each of the tensors that `sources` number. `inputs` are keyed so too."""
    given, outputs = ends_of(te_graph)
    tensors = tensors_in_order(outputs, given)
    values = {key_of(tensors[source]): array for source, array in inputs.items()}
    for index, array in constants_of(te_graph, const_dict).items():
        assert array is not None, "call fill_constants first"
        values[key_of(given[index])] = array
    wanted = {key_of(tensors[source]) for source in sources}
    known = [tensor for tensor in tensors if key_of(tensor) in values]
    # The graph may be cut, and what lies before its inputs then has no values.
    needed = {key_of(t) for t in tensors_in_order([tensors[n] for n in sources], known)}
    needed = {(op, index) for op, _ in needed for index in range(op.num_outputs)}
    pending = [t for t in tensors if key_of(t) in needed and key_of(t) not in values]
    last_reader = {key_of(t): n for n, stage in enumerate(pending) for t in stage.op.input_tensors}
    for start in range(0, len(pending), _STAGES_AT_ONCE):
        stop = start + _STAGES_AT_ONCE
        batch = pending[start:stop]
        kept = [t for t in batch if key_of(t) in wanted or last_reader.get(key_of(t), 0) >= stop]
        values |= _run(batch, kept, values)
    return {source: values[key_of(tensors[source])] for source in sources}


def _run(
    batch: Sequence[Any], kept: Sequence[Any], values: Mapping[Key, Array]
) -> dict[Key, Array]:
    copies: dict[Key, Any] = {}
    arguments: dict[Key, Array] = {}
    for tensor in batch:
        for read in tensor.op.input_tensors:
            if (key := key_of(read)) not in copies:
                copies[key] = te.placeholder(read.shape, read.dtype, f"input{len(copies)}")
                arguments[key] = np.array(values[key], str(read.dtype), order="C")
        if key_of(tensor) not in copies:
            op = _guarded(tensor.op, f"stage{len(copies)}", copies)
            copies |= {(tensor.op, index): op.output(index) for index in range(op.num_outputs)}
    # Every stage is an argument, since TVM would put small ones on the stack.
    for key, copy in copies.items():
        arguments.setdefault(key, np.zeros(shape_of(copy), str(copy.dtype)))
    try:
        with silenced():
            function = te.create_prim_func([copies[key] for key in arguments])
            tvm.compile(function, target="llvm")(*arguments.values())
    except (RuntimeError, ValueError, TypeError) as error:
        cause = str(error).strip().splitlines()[-1:]
        raise VerificationError(f"TVM cannot run the model as a reference: {cause[0]}") from error
    return {key_of(tensor): arguments[key_of(tensor)] for tensor in kept}


def _guarded(op: Any, name: str, copies: Mapping[Key, Any]) -> Any:
    """`op` reading from `copies`, under a plain name and without its attributes."""
    if not isinstance(op, te.ComputeOp):
        raise VerificationError(
            f"{op.name!r} is no te.compute, so it cannot be run as a reference."
        )

    def load(call: Any) -> Any:
        if call.op.name != "te.tensor_load":
            return call
        source, *indices = call.args
        limits = zip(indices, shape_of(source), strict=True)
        return copies[key_of(source)](*(_clamped(index, extent) for index, extent in limits))

    def divide(node: Any) -> Any:
        if "int" not in str(node.ty) or isinstance(node.b, tirx.IntImm):
            return node
        # The least integer over -1 traps too, so only the wider type divides.
        a, b = node.a.astype("int64"), node.b.astype("int64")
        return type(node)(a, tirx.Select(b == 0, te.const(1, "int64"), b)).astype(node.ty)

    divisions = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
    rules = [(tvm.ir.Call, load), *((kind, divide) for kind in divisions)]
    first = op.body[0]
    if isinstance(first, te.Reduce):  # the results of one reduction must share its operands
        source, condition, init = tvm_ffi.structural_map(
            [first.source, first.condition, first.init], rules
        )
        body = [
            te.Reduce(first.combiner, source, first.axis, condition, index, init)
            for index in range(len(op.body))
        ]
    else:
        body = tvm_ffi.structural_map(op.body, rules)
    return tvm.get_global_func("te.ComputeOp")(name, "", None, op.axis, body)


def _clamped(index: Any, extent: int) -> Any:
    index = index.astype("int32")
    return te.max(te.min(index, extent - 1), 0)
