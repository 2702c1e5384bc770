"""Which of many candidates are worth keeping."""

import numpy as np
from numpy.typing import NDArray

from cascader.integers import Ints

Numbers = NDArray[np.float64] | Ints


def undominated(size: Numbers, value: Numbers) -> Ints:
    """The indices of those whose value is below that of every smaller one, the smallest first."""
    order = np.lexsort((value, size))
    least = np.minimum.accumulate(value[order])
    return order[np.diff(least, prepend=np.inf) < 0]


def thinned(first: Numbers, second: Numbers, value: Numbers, most: int) -> Ints:
    """The same for two sizes, on a grid that is as fine as leaves at most `most` candidates."""
    cells = 512
    across, down = _cell_of(first, cells), _cell_of(second, cells // 4)
    kept = np.arange(len(value))
    while True:
        least = np.full((across.max() + 2, down.max() + 2), np.inf)
        np.minimum.at(least, (across + 1, down + 1), value[kept].astype(np.float64))
        so_far = np.minimum.accumulate(np.minimum.accumulate(least, axis=0), axis=1)
        beats = np.minimum(so_far[:-1, 1:], so_far[1:, :-1]) > least[1:, 1:]
        rows = np.flatnonzero(np.where(beats, least[1:, 1:], np.nan)[across, down] == value[kept])
        rows = rows[np.unique(across[rows] * cells + down[rows], return_index=True)[1]]
        if len(rows) <= most:
            return kept[rows]
        kept, across, down = kept[rows], across[rows] * 3 // 4, down[rows] * 3 // 4


def _cell_of(sizes: Numbers, cells: int) -> Ints:
    """Cells are finer among the small."""
    above = sizes - sizes.min()
    return np.asarray(np.sqrt(above / (above.max() or 1)) * (cells - 1), np.int64)
