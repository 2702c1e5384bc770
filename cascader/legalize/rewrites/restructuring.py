"""Rewrites of whole layers, made once it is known which of them the NPU runs.

An operator on the CPU runs as the file has it, so it keeps its very tensors.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cascader.graph.layer import Layer, Network
from cascader.graph.part import CpuPart
from cascader.graph.tensor import Tensor
from cascader.legalize.building.builder import Builder
from cascader.legalize.rewrites.axis_order import cancel_transposes
from cascader.legalize.rewrites.banding import band_dense_layers
from cascader.legalize.rewrites.merging import PermutedMatMul
from cascader.legalize.rewrites.skips import early_pieces, recompute_skips
from cascader.operators.layers import BatchMatMul, Transpose
from cascader.options import Leanness, ReadOptions


def on_cpu(builders: list[Builder]) -> set[Layer]:
    return {each.layer for each in builders if any(isinstance(p, CpuPart) for p in each.parts)}


def faster_layers(
    builders: list[Builder], network: Network, options: ReadOptions
) -> list[Layer] | None:
    """With transposes cancelled, if less is then transposed."""
    layers, fixed = [builder.layer for builder in builders], on_cpu(builders)
    if not (_are_operators(layers) and "cancelled-transposes" in options.rewrites):
        return None
    turned = cancel_transposes(layers, network.inputs, network.outputs, lambda x: x not in fixed)
    fewest = turned if _transposed_bytes(turned) < _transposed_bytes(layers) else layers
    adjoined = _with_adjoints(fewest, network, fixed)
    return None if adjoined == layers else adjoined


def _transposed_bytes(layers: list[Layer]) -> int:
    return sum(layer.outputs[0].size for layer in layers if isinstance(layer.operator, Transpose))


def _with_adjoints(layers: list[Layer], network: Network, fixed: set[Layer]) -> list[Layer]:
    """A product reads its second operand by columns, which would undo a transpose such as K's.

    That operand is made adjoint instead. Its transpose then keeps the last axis, and can be a view.
    """
    makers = {tensor: layer for layer in layers for tensor in layer.outputs}
    readers = Counter([*(t for layer in layers for t in layer.inputs), *network.outputs])
    changed: dict[Layer, Layer] = {}
    for layer in layers:
        product = layer.operator
        if not isinstance(product, BatchMatMul) or product.adjoint_b or layer in fixed:
            continue
        if isinstance(product, PermutedMatMul) and not product.keeps_matrices:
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
    return [changed.get(layer, layer) for layer in layers]


def _swapped(values: Sequence[int]) -> tuple[int, ...]:
    return (*values[:-2], values[-1], values[-2])


def leaner_layers(
    builders: list[Builder], network: Network, options: ReadOptions
) -> list[Layer] | None:
    """With more work and a lower peak, if there is a way."""
    layers, fixed, found = [builder.layer for builder in builders], on_cpu(builders), None
    if "recomputed-skips" in options.rewrites:
        found = recompute_skips(layers, network, fixed, options.leanness >= Leanness.RESTRUCTURED)
    if "banded-dense" in options.rewrites and _are_operators(network.layers):
        found = band_dense_layers(found or layers, network, fixed) or found
    return found


def skips_to_copy(builders: list[Builder], network: Network, options: ReadOptions) -> set[Tensor]:
    """Those that a lean graph keeps out of their concatenations until the rest is made."""
    if "copied-skips" not in options.rewrites:
        return set()
    return early_pieces([builder.layer for builder in builders], network, on_cpu(builders))


def _are_operators(layers: Sequence[Layer]) -> bool:
    """Whether they are those of a .tflite file. Each layer from TE stands for a stage."""
    return all(layer.source is not None for layer in layers)
