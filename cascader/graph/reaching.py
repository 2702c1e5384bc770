"""How far a Part's stripes reach into its inputs, along the rows, columns and channels of maps."""

from collections.abc import Sequence
from fractions import Fraction

from cascader.graph.maps import axes_of, on_axes
from cascader.graph.part import Part
from cascader.graph.stripes import Propagator, StripeConfig
from cascader.operators.geometry import Shape
from cascader.operators.reach import Reach, Reaches

_GREATEST_UPSCALE = 64


def reaches_of(part: Part, reads: Sequence[Shape], written: Shape) -> tuple[Reaches, ...]:
    """What the Part's propagators say, for each input seen as one of `reads`.

    They are asked what the smallest stripes need. An axis that does not simply follow its
    counterpart in the output is taken whole, which errs towards holding too much.
    """
    shape = part.output_tensors[0].shape
    outer = axes_of(shape, written)
    inner = [axes_of(t.shape, read) for t, read in zip(part.inputs, reads, strict=True)]
    upscales = [
        [_upscale(propagator, *pair) for pair in zip(axes, outer, strict=True)]
        for propagator, axes in zip(part.propagators, inner, strict=True)
    ]
    sizes = [max([1, *(each[axis] for each in upscales)]) for axis in range(3)]
    stripes = StripeConfig.tiling(shape, on_axes(outer, sizes, shape))
    needs = zip(part.calculate_input_stripe_configs(stripes), inner, reads, upscales, strict=True)
    return tuple(
        Reaches(*(_reach(need, *each) for each in zip(*per_axis, sizes, strict=True)))
        for need, *per_axis in needs
    )


def _upscale(propagator: Propagator, axis: int | None, followed: int | None) -> int:
    """How many outputs share a position of `axis`, or 0 if it does not follow that one alone."""
    if axis is None or followed is None:
        return 0
    *scales, _ = propagator.transform[axis]
    if scales[followed] <= 0 or sum(map(bool, scales)) > 1:
        return 0
    if scales[followed].is_integer():
        return 1
    fraction = Fraction(scales[followed]).limit_denominator(_GREATEST_UPSCALE)
    return fraction.denominator if float(fraction) == scales[followed] else 0


def _reach(need: StripeConfig, axis: int | None, extent: int, upscale: int, outputs: int) -> Reach:
    """From the input that stripes of `outputs` positions need."""
    if axis is None or not upscale or outputs % upscale:
        return Reach(extent, 0, extent)
    stride = round(need.strides[axis] * upscale / outputs)
    span = need.shape[axis] * upscale - (outputs - 1) * stride
    return Reach(extent, stride, span, -need.offset[axis] * upscale, upscale)
