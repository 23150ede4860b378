"""The int64 arrays that logs, baskets and batches are made of."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def offsets_of(lengths: Ints) -> Ints:
    """Returns the `len(lengths) + 1` offsets of a jagged array whose lists have these lengths."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def owners_of(lengths: Ints) -> Ints:
    """Returns the number of its list for each element of such an array."""
    return np.repeat(np.arange(len(lengths)), lengths)


def find(keys: Ints, some: Ints) -> Ints:
    """Returns the index of each of `some` among ascending `keys`, or -1 if it is not there."""
    if not len(keys):
        return np.full(len(some), -1)
    places = keys.searchsorted(some).clip(max=len(keys) - 1)
    return np.where(keys[places] == some, places, -1)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Concatenates `range(start, start + length)` for each pair."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def padded_ranges(starts: Ints, lengths: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Returns those ranges as rows, each padded with its last value, and which places are real."""
    steps, lasts = np.arange(lengths.max()), lengths[:, None] - 1
    return starts[:, None] + np.minimum(steps, lasts), steps <= lasts
