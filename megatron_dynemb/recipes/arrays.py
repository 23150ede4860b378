"""The int64 arrays that logs, baskets and batches are made of."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def offsets_of(lengths: Ints) -> Ints:
    """Returns the `len(lengths) + 1` offsets of a jagged array whose lists have these lengths."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
