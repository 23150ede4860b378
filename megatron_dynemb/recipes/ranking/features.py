"""Turns examples into a model's input. Of a user's history, only earlier seconds count.

Shapes: N examples, J features, F numbers, L labels, E events of histories.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_dynemb.recipes.arrays import Ints, owners_of, ranges
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.memory import Memory

ITEMS, CATEGORIES = "items", "categories"
_LATEST = 5


class Bag(NamedTuple):
    keys: Ints
    lengths_N: Ints


@dataclass(frozen=True, kw_only=True)
class Inputs:
    bags: list[Bag]
    """One for each of `Features.tables`."""
    numbers_NF: NDArray[np.float32]


class Features:
    """`history` is how many events are summed up for a model that cannot read them one by one."""

    def __init__(self, memory: Memory, *, history: int) -> None:
        schema = memory.schema
        self._memory, self._history = memory, history * (memory.histories is not None)
        self._roles = [role for role in ("item", "user") if role in schema.roles]
        self.tables = [
            *(f"{role}s" for role in self._roles),
            *(
                f"column {''.join(filter(str.isprintable, n))}"
                for n in (*schema.ids, *schema.lists)
            ),
            *[CATEGORIES] * (memory.catalog is not None),
            *[ITEMS] * (2 * (self._history > 0 and "item" in schema.roles)),
        ]
        """The name of each bag's table."""
        self.width = 2 * len(schema.numbers) + (self._history > 0) * (1 + 2 * len(schema.labels))

    def of(self, examples: Examples) -> Inputs:
        ones_N, by_role = np.ones(len(examples), np.int64), vars(examples)
        single = *(by_role[f"{role}s_N"] for role in self._roles), *examples.ids_NK.T
        bags = [Bag(keys_N, ones_N) for keys_N in single]
        for starts_N, lengths_N in zip(examples.starts_NJ.T, examples.lengths_NJ.T, strict=True):
            bags.append(Bag(examples.listed_V[ranges(starts_N, lengths_N)], lengths_N))
        if self._memory.catalog is not None:
            bags.append(Bag(*self._memory.categories_of(examples.items_N)))
        numbers = [np.nan_to_num(examples.numbers_NF), np.isnan(examples.numbers_NF)]
        if self._history:
            its_bags, its_numbers = self._summary(examples)
            bags += its_bags[: len(self.tables) - len(bags)]
            numbers.append(its_numbers)
        return Inputs(bags=bags, numbers_NF=np.concatenate(numbers, 1, dtype=np.float32))

    def _summary(self, examples: Examples) -> tuple[list[Bag], NDArray[np.float64]]:
        """Returns the items with and without the first label, and the labels' earlier rates."""
        histories, count = self._memory.histories, len(examples)
        assert histories is not None and histories.actions is not None
        firsts_N, counts_N = self._memory.earlier(examples.users_N, examples.seconds_N)
        lengths_N = counts_N.clip(max=self._history)
        events_E, owners_E = (
            ranges(firsts_N + counts_N - lengths_N, lengths_N),
            owners_of(lengths_N),
        )
        is_latest_E = events_E >= (firsts_N + counts_N - _LATEST)[owners_E]
        outcomes_E, columns = histories.actions[events_E], [np.log1p(counts_N) / 3 - 1]
        for label in range(examples.labels_NL.shape[1]):
            is_positive_E = (outcomes_E >> label) & 1
            for counts_E in (np.ones(len(events_E)), is_latest_E):
                hits_N = np.bincount(owners_E, is_positive_E * counts_E, count)
                misses_N = np.bincount(owners_E, counts_E, count) - hits_N
                columns.append(np.log((hits_N + 2) / (misses_N + 2)))
        items_E, is_liked_E = histories.items[events_E], outcomes_E & 1 == 1
        bags = [
            Bag(items_E[which], np.bincount(owners_E[which], minlength=count))
            for which in (is_liked_E, ~is_liked_E)
        ]
        return bags, np.stack(columns, 1)
