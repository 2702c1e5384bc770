"""Brings the Parts of attention together, so that one cascade can span them.

    QK', softmax, V = ..., product   ->   V = ..., QK', softmax, product

Only neighbours cascade. In bands of tokens, the matrix of scores then never exists whole.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeGuard

from cascader.graph.part import CpuPart, EthosuPart, Part
from cascader.operators.npu import Kind


def join_products(parts: list[Part]) -> list[Part]:
    """Run first whatever lies between two products, and does not need the earlier one."""
    order = list(parts)
    for second in filter(_is_product, parts):
        end, scores = order.index(second), second.task.reads[0]
        for start in reversed(range(end)):
            first = order[start]
            if isinstance(first, CpuPart) or any(t.is_variable for t in first.output_tensors):
                break
            if not (_is_product(first) and first.task.write.shape == scores.shape):
                continue
            dependent = _dependent(order[start : end + 1])
            if second in dependent:
                order[start : end + 1] = sorted(order[start : end + 1], key=dependent.__contains__)
                break
    return order


def between_products(parts: Sequence[Part]) -> set[Part]:
    """Those that take the scores of one product to the next."""
    products = [(index, part.task) for index, part in enumerate(parts) if _is_product(part)]
    return {
        part
        for (start, first), (end, second) in pairwise(products)
        if first.write.shape == second.reads[0].shape
        for part in parts[start + 1 : end]
    }


def _is_product(part: Part) -> TypeGuard[EthosuPart]:
    return isinstance(part, EthosuPart) and part.task.operation.kind is Kind.MATMUL


def _dependent(parts: list[Part]) -> set[Part]:
    """The first Part, and those that touch what it or another of them writes."""
    found, written = {parts[0]}, {tensor.root for tensor in parts[0].output_tensors}
    for part in parts[1:]:
        if any(tensor.root in written for tensor in (*part.inputs, *part.output_tensors)):
            found.add(part)
            written.update(tensor.root for tensor in part.output_tensors)
    return found
