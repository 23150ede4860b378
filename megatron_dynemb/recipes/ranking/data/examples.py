"""Examples as arrays, in memory or mapped.

Shapes: N examples, L labels, F numbers, K columns of one id, J columns of lists, V all their ids.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.disk_arrays import Spool, blocks, partitioned, spans, splitters_of

_ROWS_TO_SORT = 1 << 18


@dataclass(frozen=True, kw_only=True)
class Examples:
    labels_NL: NDArray[np.bool_]
    outcomes_N: Ints
    """A key for the action and the labels together, which later examples may know."""
    users_N: Ints
    items_N: Ints
    """Like `users_N`, all 0 if there is no such column."""
    micros_N: Ints
    numbers_NF: NDArray[np.float32]
    """Standardised, with NaN for an empty cell."""
    ids_NK: Ints
    starts_NJ: Ints
    lengths_NJ: Ints
    listed_V: Ints
    """The lists lie anywhere in here, so that examples can move without them."""

    def __len__(self) -> int:
        return len(self.micros_N)

    def __getitem__(self, which: Any) -> "Examples":
        return replace(self, **{name: array[which] for name, array in self._by_row().items()})

    @property
    def seconds_N(self) -> Ints:
        return self.micros_N // 10**6

    def _by_row(self) -> dict[str, NDArray[Any]]:
        return {name: array for name, array in vars(self).items() if name != "listed_V"}

    def in_time_order(self) -> "Examples":
        """Sorts on disk. Examples of one time keep their order."""
        micros, columns = self.micros_N, self._by_row()
        if all((earlier <= later).all() for earlier, later in blocks(micros[:-1], micros[1:])):
            return self
        parts = (
            replace(self, **dict(zip(columns, part, strict=True)))
            for part in partitioned(
                micros, splitters_of(micros, _ROWS_TO_SORT), [*columns.values()]
            )
        )
        return self.of_parts(part[part.micros_N.argsort(kind="stable")] for part in parts)

    def in_blocks(self) -> Iterable["Examples"]:
        return (self[span] for span in spans(len(self), _ROWS_TO_SORT >> 2))

    def of_parts(self, parts: Iterable["Examples"]) -> "Examples":
        """Concatenates selections of these examples, on disk."""
        spools = {name: Spool(a.dtype, a.shape[1:]) for name, a in self._by_row().items()}
        for part in parts:
            for name, spool in spools.items():
                spool.append(getattr(part, name))
        return replace(self, **{name: spool.finish() for name, spool in spools.items()})
