"""What keeps a compiled `.tflite` from running in a board's runtime, although the file is right."""

from collections.abc import Collection, Iterator, Sequence
from itertools import starmap

from msgspec.structs import replace

from cascader.containers.tflite.compiled_file import NPU_OPERATOR
from cascader.containers.tflite.micro_kernels import (
    DETECTION,
    kernel_memory,
    name_of,
    resolver_method,
)
from cascader.containers.tflite.micro_types import refused_types
from cascader.device.description import Device, Runtime
from cascader.errors import InputError
from cascader.frontends.tflite.model import OperatorRecord, TensorRecord, TfliteModel
from cascader.options import SearchOptions

_Operators = Sequence[tuple[OperatorRecord, Sequence[TensorRecord]]]  # with their subgraph's

UNORDERED = (
    "Tensors alone do not force the order of the CPU's operators, so LiteRT, as on the i.MX 93, "
    "may run them in another."
)
# NXP's delegate has Vela compile what it claims, so it can claim only what Vela runs on a U65.
_CLAIMED = frozenset(
    """ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION CONV_2D
    DEPTHWISE_CONV_2D ELU EXP EXPAND_DIMS FULLY_CONNECTED GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC
    MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG PACK PAD PADV2 PRELU QUANTIZE REDUCE_MAX
    REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    REVERSE_V2 RSQRT SHAPE SLICE SOFTMAX SPACE_TO_BATCH_ND SPLIT SPLIT_V SQRT SQUARED_DIFFERENCE
    SQUEEZE STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM
    UNPACK
    """.split()  # noqa: SIM905
)


def as_runtime_needs(device: Device, search: SearchOptions) -> SearchOptions:
    """With the options that the board's runtime leaves no choice in."""
    if device.runtime is Runtime.DIRECT_DRIVE:
        return replace(search, separate_io_regions=True, cop_format="COP2")
    return search


def check_runtime(device: Device, search: SearchOptions) -> None:
    if as_runtime_needs(device, search) != search:
        raise InputError(f"{_only_packed(device)} Plan again for that board.")
    if device.runtime is Runtime.NXP_DELEGATE and search.cop_format != "COP1":
        raise InputError(f"The firmware of {device.board} reads only COP1. Leave --cop-format out.")
    if device.runtime is Runtime.NXP_DELEGATE and search.separate_io_regions:
        raise InputError(
            f"--separate-io-regions cannot work on {device.board}, whose firmware gives the NPU "
            "only three base addresses. Leave it out."
        )


def _only_packed(device: Device) -> str:
    return f"The driver of {device.board} takes only COP2 with separate I/O regions."


def obstacles_in(
    model: TfliteModel, device: Device, own_kernels: Collection[str], is_packed: bool
) -> Iterator[str]:
    """`model` is compiled. The firmware brings kernels for the operators in `own_kernels`."""
    is_direct = device.runtime is Runtime.DIRECT_DRIVE
    if is_direct and not is_packed:
        return iter([f"{_only_packed(device)} Compile the original model for that board."])
    if is_packed:  # without a board, its runtime is taken to be one that can run it
        objection = (
            f"COP2 with separate I/O regions is for Linux, and the runtime of {device.board} would "
            "lay its inputs and outputs over the scratch. Leave --cop-format out."
        )
        return iter([objection] if device.board and not is_direct else [])
    operators = [(each, graph.tensors) for graph in model.subgraphs for each in graph.operators]
    if device.runtime is Runtime.NXP_DELEGATE:
        return _of_the_delegate(operators)
    own = {name.upper() for name in own_kernels}
    return _of_tflite_micro([each for each in operators if name_of(each[0]).upper() not in own])


def _of_tflite_micro(operators: _Operators) -> Iterator[str]:
    lacking: dict[str, str] = {}
    unknown: dict[str, None] = {}
    for operator, tensors in operators:
        if not resolver_method(name := name_of(operator)):
            lacking[name] = name
        elif types := refused_types(operator, tensors):
            lacking[f"{name} {types}"] = name
        elif name != NPU_OPERATOR and not kernel_memory(operator, tensors):
            unknown[name] = None
    if lacking:
        is_hybrid = any("with weights" in each for each in lacking)
        remedy = "Quantise the activations too" if is_hybrid else "Export the model without that"
        yield (
            f"TFLite Micro has no kernel for {', '.join(lacking)}, which the CPU would have to "
            f"run. {remedy} or, if your firmware brings a kernel, pass "
            f"--own-kernels {','.join(dict.fromkeys(lacking.values()))}."
        )
    if unknown:
        yield (
            f"What {', '.join(unknown)} takes of the arena is not known. Pass --own-kernels "
            f"{','.join(unknown)}, and add that yourself, as with --reserve."
        )
    # Sizes that follow from a SHAPE are the same on every run.
    if not any(each.code == "SHAPE" for each, _ in operators) and any(starmap(_resizes, operators)):
        yield (
            "A SLICE has a size that is computed, and TFLite Micro, which resizes no tensor, gives "
            "wrong results. If it is in a Keras RNN, export that with unroll=True."
        )
    if any(
        name_of(operator) == DETECTION and not all(tensors[i].shape for i in operator.outputs)
        for operator, tensors in operators
    ):
        yield (
            f"The file gives no shapes for the results of {DETECTION}, and TFLite Micro's kernel "
            "writes past them. Export the model with static output shapes."
        )


def _resizes(operator: OperatorRecord, tensors: Sequence[TensorRecord]) -> bool:
    if operator.code != "SLICE" or len(operator.inputs) != 3 or not operator.outputs:
        return False
    size, result = tensors[operator.inputs[2]], tensors[operator.outputs[0]]
    return not size.data.size and -1 in result.signature


def _of_the_delegate(operators: _Operators) -> Iterator[str]:
    if claimed := dict.fromkeys(
        each.code for each, tensors in operators if _is_claimed(each, tensors)
    ):
        yield (
            f"NXP's delegate may claim the CPU's {', '.join(claimed)} too, and then refuses the "
            "file or overwrites its arena. Change the model so that the NPU runs it, or do it in "
            "the application."
        )
    on_npu = ((each, tensors) for each, tensors in operators if each.custom_code == NPU_OPERATOR)
    if any(tensors[i].is_variable for each, tensors in on_npu for i in each.inputs):
        yield (
            "NXP's delegate copies state to the NPU before each inference, and never back, so this "
            "model would forget it. Make the state an input and an output of the model."
        )


def _is_claimed(operator: OperatorRecord, tensors: Sequence[TensorRecord]) -> bool:
    """It takes an ARG_MAX of any type, and otherwise integers."""
    operands = (tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0)
    is_integer = not any("float" in tensor.type for tensor in operands)
    return operator.code in _CLAIMED and (is_integer or operator.code == "ARG_MAX")
