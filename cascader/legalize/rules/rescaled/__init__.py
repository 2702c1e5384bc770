"""Rules for the descriptions in `cascader.operators.rescaled`. Importing this registers them."""

from cascader.legalize.rules.rescaled import elementwise, resampling, sums

__all__ = ["elementwise", "resampling", "sums"]
