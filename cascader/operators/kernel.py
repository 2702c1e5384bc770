"""An elementwise or backward kernel, as one layer."""

from enum import StrEnum, auto

from cascader.operators.layers import Operator


class Formula(StrEnum):
    COPY = auto()
    ADD = auto()
    MULTIPLY = auto()
    DEG2RAD = auto()
    RAD2DEG = auto()


class Kernel(Operator, frozen=True):
    """A formula of one or two broadcast inputs, perhaps summed, perhaps added to a last input."""

    op_name = "kernel"
    formula: Formula
    scalar: int | float | None = None  # in place of a second input
    summed: tuple[int, ...] = ()  # axes of the first input
    accumulates: bool = False  # kAddTo

    @property
    def name(self) -> str:
        """The kernel that computes this: the forward one, unless it sums or accumulates."""
        if self.formula is Formula.COPY:
            return "backward_vadd" if self.summed else "backward_add_scalar"
        forward = self.formula.value + ("" if self.scalar is None else "_scalar")
        is_gradient = self.formula is not Formula.ADD and (self.accumulates or self.summed)
        return f"backward_{forward}" if is_gradient else forward

    def is_one_addition(self, dtype: str) -> bool:
        """Whether the NPU's ADD takes the scalar in too, and so saturates only the final result."""
        return self.accumulates and self.scalar is not None and dtype in ("int8", "uint8")
