"""Rules for the descriptions in `cascader.operators.integer`, which TFLite never produces."""

from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import rescaling, value_range
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import elementwise, pooling, row_pools, softmax, windows
from cascader.operators.integer import Lookup, Pointwise, RescaledPool, TableSoftmax
from cascader.operators.layers import Reduction
from cascader.operators.npu import UNIT, Activation, Kind, Operation


@legalizes(Pointwise.op_name)
def pointwise(builder: Builder) -> None:
    operation = builder.operator(Pointwise).operation
    if builder.optional_input(1):
        elementwise.apply(builder, operation, *elementwise.operands(builder))
    else:
        write, read = builder.as_map(Strided.of(builder.output), Strided.of(builder.input()))
        builder.pointwise(operation, [read], write)


@legalizes(Lookup.op_name, inputs=1)
def look_up(builder: Builder) -> None:
    source, result = builder.input(), builder.output
    entries = builder.operator(Lookup).entries
    is_bytes = source.element_bytes == result.element_bytes == 1
    require(is_bytes and len(entries) == 256, "a table takes 8 bits to 8 bits, in 256 entries")
    # The table is indexed in the type of the result.
    offset = value_range(result.dtype)[0] - value_range(source.dtype)[0]
    operation = Operation(
        Kind.AVERAGE_POOL,
        source.dtype,
        result.dtype,
        ifm_zero_point=max(-offset, 0),
        ofm_zero_point=max(offset, 0),
        output_scale=UNIT,
        activation=Activation.TABLE,
    )
    write, read = builder.as_map(Strided.of(result), Strided.of(source))
    table = builder.constant("table", entries, result.dtype)
    builder.pointwise(operation, [read], write, table=table)


@legalizes(RescaledPool.op_name, inputs=1)
def rescaled_pool(builder: Builder) -> None:
    layer = builder.operator(RescaledPool)
    pool, rescale, dtype = layer.pool, layer.rescale, builder.input().dtype
    require(pool.window.dilation_y == pool.window.dilation_x == 1, "a pool has no dilation")
    y, x = windows.axes_of(pool.window, pool.padding)
    for read, write in windows.images(builder):
        if pool.reduction is Reduction.MAX:
            operation = pooling.pool(Kind.MAX_POOL, dtype)
        elif not rescale.scales:
            operation = pooling.average(read, write, y, x).but(
                ifm_zero_point=rescale.input_zero_point, ofm_zero_point=rescale.output_zero_point
            )
        else:
            require(not any(pool.padding), "the NPU divides a padded pool by its own count")
            operation = rescaling(pooling.pool(Kind.AVERAGE_POOL, dtype), rescale)
        row_pools.slide(builder, operation.but(clamp=rescale.clamp), read, write, y, x)


@legalizes(TableSoftmax.op_name, inputs=1)
def table_softmax(builder: Builder) -> None:
    softmax.with_exponentials(builder, builder.operator(TableSoftmax).exponentials.astype("int64"))
