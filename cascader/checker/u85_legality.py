"""What the U85 accepts of the things that it alone has, as far as Vela's source tells."""

from operator import gt

from cascader.checker.arenas import Fault
from cascader.device.description import Npu
from cascader.device.families import Capability
from cascader.device.memory import BRICK, Layout
from cascader.operators.geometry import POINT, Shape
from cascader.operators.npu import (
    BINARY,
    ELEMENT_BYTES,
    ELEMENTWISE,
    U85_ONLY,
    Kind,
    StoredOrder,
    Traversal,
)
from cascader.program.steps import Accumulators, NpuStep

_NEEDED_FOR = {Kind.MATMUL: Capability.MATRIX_PRODUCTS, Kind.RESIZE: Capability.RESIZING}
_MOST_LINKS = 3
_MOST_INPUTS = 3  # that a whole chain reads from memory
_ELEMENTWISE_TRANSPOSES = (StoredOrder.HWC, StoredOrder.HCW, StoredOrder.CHW)
_RESIZE_BYTES_PER_MAC = 1  # a sixth of the chaining buffer, which holds a resize's input row


def first_extension(npu: Npu, step: NpuStep) -> str | None:
    """Something in the step that the NPU lacks."""
    operation, kind = step.operation, step.operation.kind
    keeps_sums = step.accumulators is not Accumulators.ZERO or not step.stores
    needs = {
        f"is {kind}": (kind in U85_ONLY, _NEEDED_FOR.get(kind, Capability.LOGIC)),
        "scales each operand in full": (operation.is_native, Capability.OPERAND_SCALES),
        "rearranges its output": (operation.rearranges, Capability.REARRANGING),
        "has fast or sparse weights": (step.fast_weights or step.sparse, Capability.WEIGHT_FORMATS),
        "keeps its accumulators": (keeps_sums, Capability.KEPT_SUMS),
    }
    lacking = (name for name, (is_used, need) in needs.items() if is_used and not npu.can(need))
    return next(lacking, "has a chain" if step.chain and not npu.traits.most_links else None)


def check_extensions(npu: Npu, step: NpuStep) -> None:
    operation, kind = step.operation, step.operation.kind
    if step.micro_block and not _suits(npu, step, step.micro_block):
        raise Fault(f"has a micro-block that cannot do a {kind} of {operation.ifm_dtype}")
    if (step.fast_weights or step.sparse) and kind is not Kind.CONV:
        raise Fault(f"gives a {kind} fast or sparse weights")
    keeps_sums = step.accumulators is Accumulators.KEPT or not step.stores
    if keeps_sums and (kind in ELEMENTWISE or any(map(gt, step.computed, step.block))):
        raise Fault("keeps accumulators that are not those of one block")
    if kind is Kind.MATMUL and (operation.window != POINT or step.computed.height != 1):
        raise Fault("multiplies matrices that are not laid out as one row")
    if (operation.resampling is None) == (kind is Kind.RESIZE):
        raise Fault(f"has the wrong resampling for {kind}")
    if operation.resampling:
        _check_resize(npu, step)
    if operation.rearranges:
        _check_arrangement(npu, step)
    if step.chain:
        _check_chain(step)


def _suits(npu: Npu, step: NpuStep, micro: Shape) -> bool:
    operation, kind = step.operation, step.operation.kind
    if micro not in npu.micro_blocks:
        return False
    if kind in ELEMENTWISE or (kind is Kind.RESCALE and not step.stores):
        return True
    depths = {each.depth for each in npu.micro_blocks}
    if max(depths) > BRICK:  # the deep ones are for products alone
        return kind is Kind.CONV or (micro.depth > BRICK) == (kind is Kind.MATMUL)
    if min(depths) == BRICK or kind is Kind.RESIZE:
        return True
    size = 1 if kind is Kind.RESCALE else ELEMENT_BYTES[operation.ifm_dtype]
    if micro.depth < BRICK:
        return size > 1 or kind in (Kind.CONV, Kind.MATMUL, Kind.REDUCE_SUM)
    if kind is Kind.CONV:
        taps = operation.window.height * operation.window.width
        return size == 2 and taps == 1 and step.traversal is Traversal.DEPTH_FIRST
    return size == 1 and kind not in (Kind.MATMUL, Kind.REDUCE_SUM)


def _check_resize(npu: Npu, step: NpuStep) -> None:
    assert step.operation.resampling
    _, rows, columns = step.operation.resampling
    for phase, (outputs, _) in zip(step.phase, (rows, columns), strict=True):
        if not -outputs <= phase < outputs:
            raise Fault("starts a resize more than one pixel from its input's first")
    pixel_bytes = BRICK * ELEMENT_BYTES[step.operation.ifm_dtype]
    pixels = npu.macs_per_cycle * _RESIZE_BYTES_PER_MAC // pixel_bytes
    is_too_wide = (step.block.width - 1) * columns.inputs > (pixels - 2) * columns.outputs
    if step.block.height != 1 or step.block.depth > BRICK or is_too_wide:
        raise Fault("has a block that is too large for a resize")


def _check_arrangement(npu: Npu, step: NpuStep) -> None:
    operation, kind, order = step.operation, step.operation.kind, step.operation.transpose
    if operation.reverse is None:
        is_native = (
            order in _ELEMENTWISE_TRANSPOSES if kind in ELEMENTWISE else kind is not Kind.RESIZE
        )
    else:
        is_native = order is StoredOrder.HWC and kind not in ELEMENTWISE
    if not is_native or step.chain:
        raise Fault(
            f"rearranges the output of a {'chain' if step.chain else kind} as the NPU cannot"
        )
    block = order.stored(step.block)
    if any(map(gt, block, npu.max_block)):
        raise Fault("has a block that is over the largest once it is transposed")
    if step.ofm.layout is Layout.NHCWB16 and order.axes[2] != 2 and block.depth % BRICK:
        raise Fault("has a block that is not whole bricks once it is transposed")
    if operation.reverse == 2 and block.depth > max(
        BRICK, step.micro_block.depth if step.micro_block else 0
    ):
        raise Fault(f"reverses its channels in blocks of more than {BRICK}")


def _check_chain(step: NpuStep) -> None:
    if step.operation.kind in (Kind.RESIZE, Kind.RESCALE) or not step.stores:
        raise Fault(f"starts a chain with a {step.operation.kind}")
    inputs = 1 + sum(fm is not None for fm in (step.ifm2, *(each.operand for each in step.chain)))
    if len(step.chain) > _MOST_LINKS or inputs > _MOST_INPUTS:
        raise Fault(f"chains over {_MOST_LINKS + 1} operations, or over {_MOST_INPUTS} inputs")
    if any(link.reformats_accumulators for link in step.chain):
        raise Fault("changes ACC_FORMAT inside its chain, whose first operation still uses it")
    dtype = step.operation.ofm_dtype
    for operation, operand in ((link.operation, link.operand) for link in step.chain):
        if operation.kind not in ELEMENTWISE or operation.rearranges:
            raise Fault(f"chains a {operation.kind}, or one that rearranges its output")
        if operation.ifm_dtype != dtype:
            raise Fault(f"chains a result of {dtype} to an input of {operation.ifm_dtype}")
        if operand and (operation.kind not in BINARY or operation.scalar is not None):
            raise Fault(f"has the wrong number of inputs for its chained {operation.kind}")
        if operand and any(
            n not in (1, m) for n, m in zip(operand.shape, step.computed, strict=True)
        ):
            raise Fault(f"cannot broadcast the input of its chained {operation.kind}")
        dtype = operation.ofm_dtype
