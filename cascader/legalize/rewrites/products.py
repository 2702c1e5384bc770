"""Dense layers and matrix products, in the forms that the NPU and the other rewrites take best."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.operators.geometry import NO_PADDING
from cascader.operators.layers import BatchMatMul, Conv2D, Dense, Reshape, Structural, Transpose


def dense_for_pixels(draft: Draft) -> None:
    """ExecuTorch writes a linear layer as a convolution of images of one pixel."""
    moved = {
        layer.outputs[0]
        for layer in draft.layers
        if isinstance(layer.operator, Structural) and layer not in draft.fixed
    }
    layers: list[Layer] = []
    for layer in draft.layers:
        operator, source = layer.operator, layer.inputs[0] if layer.inputs else None
        is_linear = (
            isinstance(operator, Conv2D)
            and not (layer in draft.fixed or layer.inexact)
            and operator.padding == NO_PADDING
            and source
            and source.shape[1:3] == (1, 1)
            and (source in moved or source.shape[0] > 1)
        )
        layers += (is_linear and _as_dense(layer)) or [layer]
    draft.revise(layers)


def _as_dense(layer: Layer) -> list[Layer] | None:
    (source, weights, *bias), (result,), operator = layer.inputs, layer.outputs, layer.operator
    assert source and weights and isinstance(operator, Conv2D)
    is_grouped = weights.shape[-1] != source.shape[-1]
    if is_grouped or not all(each.is_constant for each in (weights, *bias) if each):
        return None
    rows, features = (
        Tensor(t.shape[::3], t.dtype, name=t.name, quantization=t.quantization)
        for t in (source, result)
    )
    dense = Dense(operator.fused, operator.rescale)
    return [
        Layer(f"{layer.name}/rows", "reshape", Reshape(), (source,), (rows,)),
        replace(layer, operator=dense, inputs=(rows, weights, *bias), outputs=(features,)),
        Layer(f"{layer.name}/pixels", "reshape", Reshape(), (features,), (result,)),
    ]


def take_adjoints(draft: Draft) -> None:
    """A product reads its second operand by columns, which would undo a transpose such as K's.

    That operand is made adjoint instead. Its transpose then keeps the last axis, and can be a view.
    """
    layers, network, fixed = draft.layers, draft.network, draft.fixed
    makers = {tensor: layer for layer in layers for tensor in layer.outputs}
    readers = Counter([*(t for layer in layers for t in layer.inputs), *network.outputs])
    changed: dict[Layer, Layer] = {}
    for layer in layers:
        product = layer.operator
        if not isinstance(product, BatchMatMul) or product.adjoint_b or layer in fixed:
            continue
        if product.permutation and min(product.permutation[-2:]) < len(product.permutation) - 2:
            continue
        a, b = layer.inputs
        maker = makers.get(b) if b and readers[b] == 1 else None
        if not (b and maker and isinstance(maker.operator, Transpose)) or maker in fixed:
            continue
        order = maker.operator.permutation
        if maker.operator.shape or order[-2:-1] != (len(order) - 1,):
            continue
        rows = Tensor(_swapped(b.shape), b.dtype, name=b.name, quantization=b.quantization)
        changed[maker] = replace(maker, operator=Transpose(_swapped(order)), outputs=(rows,))
        changed[layer] = replace(layer, operator=replace(product, adjoint_b=True), inputs=(a, rows))
    draft.revise([changed.get(layer, layer) for layer in layers])


def _swapped(values: Sequence[int]) -> tuple[int, ...]:
    return (*values[:-2], values[-1], values[-2])
