"""Rescaled sums over axes, and matrix products."""

from cascader.legalize.building.builder import Builder
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import dense, filters, pooling
from cascader.operators.rescaled import RescaledProduct, RescaledSum


@legalizes(RescaledSum.op_name, inputs=1)
def rescaled_sum(builder: Builder) -> None:
    layer, tensor = builder.operator(RescaledSum), builder.input()
    source, result = pooling.arranged(builder, tensor, layer.axes, builder.output)
    if tensor.dtype == "int32" and result.shape[2] == source.shape[2]:
        # The NPU sums int32 only over channels.
        order = sorted(range(len(tensor.shape)), key=lambda axis: axis in layer.axes)
        moved = Strided.of(tensor).permuted(order)
        copy = builder.temporary("gathered", moved.shape, "int32")
        builder.copy(moved, copy)
        result = Strided.of(builder.output).viewed((1, -1, 1))
        source = copy.viewed((*result.shape[:2], -1))
    pooling.sum_map(builder, source, result, layer.rescale)


@legalizes(RescaledProduct.op_name, inputs=2)
def rescaled_product(builder: Builder) -> None:
    layer = builder.operator(RescaledProduct)
    a, b, result = map(Strided.of, (builder.input(0), builder.input(1), builder.output))
    rows = b if layer.adjoint_b else b.permuted((0, 2, 1))
    values, zero_point = b.tensor.values, layer.second_zero_point
    if values is None or b.dtype != "int8":
        dense.multiply_rows(builder, a, builder.gathered(rows), result, layer.rescale, zero_point)
        return
    centred = values.astype("int16") - zero_point
    for index, matrix in enumerate(centred if layer.adjoint_b else centred.swapaxes(1, 2)):
        weights = builder.constant("weights", matrix, "int16")
        operands = filters.Operands(a.tensor, weights, None, result.tensor)
        what = filters.of(builder, operands, rescale=layer.rescale, as_ohwi=dense.as_point_filter)
        dense.across_channels(builder, what, a[index], result[index])
