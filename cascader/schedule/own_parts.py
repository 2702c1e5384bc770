"""Parts that describe themselves: the user's own, and CPU operators with propagators."""

from collections.abc import Sequence

import numpy as np

from cascader.errors import InputError
from cascader.graph.maps import axes_of
from cascader.graph.part import EthosuPart, Part, Target
from cascader.graph.performance import BufferMode
from cascader.graph.stripes import StripeConfig
from cascader.graph.tensor import Region, Tensor
from cascader.operators.geometry import Shape


def map_of(tensor: Tensor) -> Shape:
    """Its last three axes. A signal or a matrix that the NPU never sees runs down the rows."""
    shape = Region.whole(tensor).shape
    users = (*tensor.producers, *tensor.consumers)
    if shape.height > 1 or any(isinstance(part, EthosuPart) for part in users):
        return shape
    return Shape(shape.width, 1, shape.depth) if shape.width > 1 else Shape(shape.depth, 1, 1)


def has_stripes(part: Part) -> bool:
    """Whether a Part that is no NPU operation may run a piece at a time."""
    if part.target not in set(Target):
        raise InputError(f"{part!r} has the target {part.target!r}. Use 'cpu', 'npu' or 'inline'.")
    tensors = (*part.inputs, *part.output_tensors)
    if not part.may_be_striped or len(part.output_tensors) != 1:
        return False
    _check_propagators(part)
    plain = all(tensor.size and not tensor.is_variable and not tensor.view for tensor in tensors)
    return plain and axes_of(tensors[-1].shape, map_of(tensors[-1])) != (None, None, None)


def _check_propagators(part: Part) -> None:
    rank = len(part.output_tensors[0].shape)
    found = [(len(each.transform), len(each.transform[0])) for each in part.propagators]
    wanted = [(len(tensor.shape) + 1, rank + 1) for tensor in part.inputs]
    if found != wanted:
        raise InputError(
            f"{part!r} needs a propagator for each input, with these rows and columns: {wanted}."
            f" It has {found}."
        )


def whole_cycles(part: Part) -> int:
    output = part.output_tensor
    if output is None or not output.size:
        return int(getattr(part, "cycles", 0))
    return _cycles(part, StripeConfig.tiling(output.shape, output.shape), BufferMode.ROLLING)


def striped_cycles(part: Part, ranges: Sequence[Sequence[Sequence[int]]]) -> int:
    """For steps that start and stop at these rows, columns and channels of the output."""
    output = part.output_tensors[0]
    fields = [(extent, extent, extent, 1, 0) for extent in output.shape]
    mode = BufferMode.ROLLING
    for axis, edges in zip(axes_of(output.shape, map_of(output)), ranges, strict=True):
        start, stop = np.transpose(edges)
        if axis is not None and len(start) > 1:
            # Stripes that overlap are cut short at the first edge, so count back from the last.
            stride = int((start[1:] - start[:-1]).max()) or int(stop[1] - stop[0]) or 1
            offset = min(int(start[-1]) - (len(start) - 1) * stride, 0)
            size = int((stop - start).max())
            fields[axis] = (size, output.shape[axis] - offset, stride, len(start), offset)
            mode = BufferMode.RECOMPUTE if size > stride else mode
    shape, extent, strides, stripes, offsets = zip(*fields, strict=True)
    order = range(1, len(fields) + 1)
    return _cycles(part, StripeConfig(shape, extent, strides, order, stripes, offsets), mode)


def _cycles(part: Part, config: StripeConfig, mode: BufferMode) -> int:
    return round(part.cycles_of([config], mode)[0])
