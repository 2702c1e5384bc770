"""What the hardware accepts in one step: boxes, windows, alignment and blocks.

These rules are read from Vela's source a second time, forwards: the planner asks which blocks
fit, and this asks whether one does.
"""

import math

from cascader.checker.arenas import Fault, tiles_of
from cascader.checker.u85_legality import check_extensions, first_extension
from cascader.checker.windows import axes_of
from cascader.device.description import Npu
from cascader.device.families import Capability
from cascader.device.memory import ALIGNMENT, BRICK, Layout, Memory
from cascader.device.timing import SeparateRams, SharedBanks
from cascader.integers import ceil_div, round_up
from cascader.operators.geometry import POINT, Shape
from cascader.operators.npu import (
    BINARY,
    ELEMENT_BYTES,
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    WEIGHTED,
    Activation,
    Kind,
    Operation,
    Traversal,
    Upscale,
)
from cascader.program.steps import (
    TABLE_BUFFER,
    Accumulators,
    Buffer,
    DmaStep,
    FeatureMap,
    NpuStep,
    Span,
)

_KERNEL_PIECE = 8
_COPYING = (Kind.AVERAGE_POOL, Kind.MAX_POOL, Kind.SUM_POOL, Kind.RESCALE)


def dims(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def is_elementwise(operation: Operation) -> bool:
    """A pool of one tap counts: it is how the NPU copies or looks up, and Vela runs it in place."""
    is_copy = operation.kind in _COPYING and operation.window == POINT
    return (operation.kind in ELEMENTWISE or is_copy) and not operation.rearranges


def check_shapes(npu: Npu, step: NpuStep) -> None:
    """Everything about a step that does not depend on its addresses."""
    if extension := first_extension(npu, step):
        raise Fault(f"{extension}, which only the U85 has")
    _check_operands(step)
    _check_window(step)
    _check_block(npu, step)
    check_extensions(npu, step)


def _check_operands(step: NpuStep) -> None:
    operation, kind, ofm = step.operation, step.operation.kind, step.computed
    takes_two = kind is Kind.MATMUL or step.accumulators is Accumulators.IFM2
    if (step.ifm2 is not None) != (takes_two or (kind in BINARY and operation.scalar is None)):
        raise Fault(f"has the wrong number of inputs for {kind}")
    if step.ifm2 and kind is Kind.MATMUL:
        if step.ifm2.shape != (1, ofm.depth, step.ifm.shape.depth):
            raise Fault(f"cannot multiply {dims(step.ifm.shape)} by {dims(step.ifm2.shape)}")
    elif step.ifm2:
        _check_broadcast(step.ifm2.shape, ofm)
    by_channel = kind in WEIGHTED or (operation.is_native and operation.output_scale is None)
    if (bool(step.weights), bool(step.scales)) != (kind in WEIGHTED, by_channel):
        raise Fault(f"has the wrong weights or scales for {kind}")
    if kind in ELEMENTWISE and operation.is_native:
        _check_broadcast(step.ifm.shape, ofm)
    elif kind not in READS_ALL_CHANNELS and step.ifm.shape.depth != ofm.depth:
        raise Fault(f"reads {step.ifm.shape.depth} channels to write {ofm.depth}")
    if kind is Kind.REDUCE_SUM and ofm.depth != 1:
        raise Fault("sums over depth into more than one channel")


def _check_broadcast(operand: Shape, result: Shape) -> None:
    if any(n not in (1, m) for n, m in zip(operand, result, strict=True)):
        raise Fault(f"cannot broadcast {dims(operand)} to {dims(result)}")


def _check_window(step: NpuStep) -> None:
    operation, padding, window = step.operation, step.padding, step.operation.window
    plain = window == POINT and not any(padding) and operation.upscale is Upscale.NONE
    if operation.kind in ELEMENTWISE and not plain:
        raise Fault("gives an elementwise operation a window, padding or upscaling")
    if max(window.stride_y, window.stride_x) > 3 or max(window.dilation_y, window.dilation_x) > 2:
        raise Fault("has a stride over 3 or a dilation over 2")
    if max(padding.top, padding.left) > 127 or max(padding.bottom, padding.right) > 128:
        raise Fault("has more padding than the registers hold")
    if window.height * window.width > 1 << 16:
        raise Fault("has a window of over 65,536 taps")
    divides = operation.kind is Kind.AVERAGE_POOL and (any(padding) or operation.is_native)
    if divides and max(window.height, window.width) > _KERNEL_PIECE:
        raise Fault("pads an average over more than 8x8")
    if operation.resampling or (operation.kind in ELEMENTWISE and operation.is_native):
        return
    # No register holds the input's height or width: the NPU reads as much as the windows span.
    axes, after = axes_of(operation, padding), (padding.bottom, padding.right)
    read = tuple(
        ceil_div(axis.reach(0, outputs)[1] - spare, axis.factor)
        for axis, outputs, spare in zip(axes, step.computed, after, strict=False)
    )
    if read != step.ifm.shape[:2]:
        raise Fault(f"declares an input of {dims(step.ifm.shape[:2])}; it reads {dims(read)}")


def _check_block(npu: Npu, step: NpuStep) -> None:
    block = step.block
    if any(size > most for size, most in zip(block, npu.max_block, strict=True)):
        raise Fault(f"has a block of {dims(block)}, over the largest, {dims(npu.max_block)}")
    if step.operation.resampling:
        return
    micro_blocks = [step.micro_block] if step.micro_block else npu.micro_blocks
    if step.operation.kind in ELEMENTWISE:  # which go a brick at a time on the widest arrays
        micro_blocks = [each._replace(depth=min(each.depth, BRICK)) for each in micro_blocks]
    if all(any(n % m for n, m in zip(block, micro, strict=True)) for micro in micro_blocks):
        raise Fault(f"has a block of {dims(block)}, which is not made of whole micro-blocks")
    if block.depth < step.computed.depth and block.depth % BRICK:
        raise Fault(f"splits its depth in blocks of {block.depth}, not a multiple of {BRICK}")
    if isinstance(npu.storage, SharedBanks):
        _check_banks(npu, npu.storage, step)
    else:
        _check_rams(npu, npu.storage, step)


def input_slice_depth(npu: Npu, step: NpuStep) -> int:
    """The channels of input that one job loads."""
    if step.operation.kind not in READS_ALL_CHANNELS:
        return step.block.depth
    size = ELEMENT_BYTES[step.operation.ifm_dtype]
    if step.traversal is Traversal.PART_KERNEL:
        most = 16
    elif isinstance(npu.storage, SeparateRams):
        is_small = (
            npu.macs_per_cycle <= 256 and step.micro_block and step.micro_block.depth == BRICK
        )
        most = (128 if size == 1 else 64) if step.sparse else 32 if size == 4 or is_small else 64
    else:
        most = 16 if size == 2 else 32
    return min(round_up(step.ifm.shape.depth, 4 if size == 2 else 8), most)


def _input_block(npu: Npu, step: NpuStep) -> Shape:
    window, upscale = step.operation.window, step.operation.upscale
    height = (step.block.height - 1) * window.stride_y + min(window.span_y, _KERNEL_PIECE)
    width = (step.block.width - 1) * window.stride_x + min(window.span_x, _KERNEL_PIECE)
    if upscale is not Upscale.NONE:
        height, width = (ceil_div(n + (upscale is Upscale.NEAREST), 2) for n in (height, width))
    return Shape(height, width, input_slice_depth(npu, step))


def _check_banks(npu: Npu, storage: SharedBanks, step: NpuStep) -> None:
    def banks(size_bytes: int, granule: int) -> int:
        return round_up(2 * ceil_div(size_bytes, storage.bank_bytes), granule)

    operation, micro, block = step.operation, npu.micro_blocks[0], step.block
    size, ifm = ELEMENT_BYTES[operation.ifm_dtype], _input_block(npu, step)
    pixels = round_up(ifm.height, micro.height) * round_up(ifm.width, micro.width)
    needed = banks(pixels * round_up(ifm.depth * size, 8), storage.input_granule_banks[size == 4])
    if operation.kind in ELEMENTWISE:
        needed *= 2 if step.ifm2 else 1
    else:
        # A single row under a window one row high takes accumulators for that row alone.
        rows = 1 if step.ofm.shape.height == operation.window.height == 1 else block.height
        accumulators = rows * block.width * round_up(block.depth, 8)
        granule = storage.accumulator_granule_banks[operation.accumulator_bits > 32]
        needed += banks(accumulators * operation.accumulator_bits // 8, granule)
    has_table = storage.table_is_reserved or operation.activation is Activation.TABLE
    free = storage.banks - storage.output_banks - storage.table_banks * has_table
    if needed > free:
        raise Fault(f"has a block of {dims(block)}, which needs {needed} banks of {free}")


def _check_rams(npu: Npu, storage: SeparateRams, step: NpuStep) -> None:
    """One copy of each block must fit. Arm's source gives no rule for the U85 beyond its policy."""
    operation = step.operation
    if operation.kind in ELEMENTWISE:
        return
    loaded = math.prod(map(min, _input_block(npu, step), step.ifm.shape))
    input_bytes = (
        0 if operation.kind is Kind.RESCALE else loaded * ELEMENT_BYTES[operation.ifm_dtype]
    )
    accumulator_bytes = step.block.elements * (8 if operation.accumulator_bits > 32 else 4)
    if input_bytes > storage.input_bytes or accumulator_bytes > storage.accumulator_bytes:
        raise Fault(f"has a block of {dims(step.block)}, too large for the NPU's inner memories")


def check_layout(fm: FeatureMap, element_bytes: int, buffer: Buffer) -> None:
    bricks = fm.layout is Layout.NHCWB16
    fixed, implied = (
        (fm.stride_x, BRICK * element_bytes) if bricks else (fm.stride_c, element_bytes)
    )
    if fixed != implied:
        raise Fault(f"has a stride of {fixed} where {fm.layout} implies {implied}")
    unit = ALIGNMENT if bricks else element_bytes
    starts = (buffer.offset + offset for *_, offset in tiles_of(fm))
    if any(n % unit for n in (*starts, fm.stride_y, fm.stride_x, fm.stride_c)):
        raise Fault(f"has an {fm.layout} address or stride that is not a multiple of {unit}")


def _address(span: Span, buffers: tuple[Buffer, ...]) -> int:
    return span.offset + (0 if span.buffer == TABLE_BUFFER else buffers[span.buffer].offset)


def check_streams(npu: Npu, step: NpuStep, buffers: tuple[Buffer, ...]) -> None:
    if step.micro_block:  # a U85 has one stream of scales, for any number of weights
        is_paired = len(step.scales) == 1
    else:
        is_paired = len(step.weights) == len(step.scales) <= npu.cores
    if not is_paired:
        raise Fault("does not have one stream of weights and one of scales for each core in use")
    aligned = [_address(span, buffers) for span in step.weights]
    if any(n % ALIGNMENT for n in (*aligned, *(s.length for s in (*step.weights, *step.scales)))):
        raise Fault(f"has weights or scales that are not aligned to {ALIGNMENT} bytes")


def check_transfer(npu: Npu, step: DmaStep, buffers: tuple[Buffer, ...]) -> None:
    source, destination = step.source, step.destination
    if source.length != destination.length or not source.length:
        raise Fault(f"copies {source.length:,} bytes to {destination.length:,}")
    if step.indexing and step.indexing.scatters:
        raise Fault("scatters bytes by indices in a tensor, which Cascader can time but not replay")
    if (step.repeats or step.indexing) and not npu.can(Capability.INDEXED_TRANSFERS):
        raise Fault("is a strided or indexed DMA, which only the U85 has")
    if source.buffer == TABLE_BUFFER:
        raise Fault("copies from the table memory")
    strict = [destination] if destination.buffer == TABLE_BUFFER else []
    for span in (source, destination) if npu.traits.aligns_every_dma else strict:
        if _address(span, buffers) % ALIGNMENT or span.length % ALIGNMENT:
            raise Fault(f"is a DMA whose address or length is not a multiple of {ALIGNMENT}")


def check_writable(memory: Memory | None) -> None:
    if memory is Memory.FLASH:
        raise Fault("writes to the constants' read-only memory")
