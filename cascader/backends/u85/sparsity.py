"""Which filters the U85 can run at twice the speed."""

import numpy as np
from numpy.typing import NDArray


def is_sparse(weights: NDArray[np.int16]) -> bool:
    """Whether at most two of every four input channels have a weight, and all fit a byte."""
    if len(weights) > 1 and not is_sparse(weights[:1]):
        return False  # as for most filters, found at a fraction of the work
    starts = np.arange(0, weights.shape[3], 4)
    used = np.add.reduceat((weights != 0).view(np.uint8), starts, axis=3)
    return bool(used.max() <= 2 and np.abs(weights).max() <= 127)
