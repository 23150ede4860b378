"""How well lists of recommended items match the baskets that were really bought."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_dynemb.recipes.baskets import Ints


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Means over users.

    `hit` is the share of users who bought at least one recommended item. `recall` is the share
    of a basket that was recommended, so it cannot reach 1 for a basket longer than the list.
    """

    hit: float
    recall: float


def measure(recommended: Sequence[Ints], targets: Sequence[Ints]) -> Metrics:
    """Compare each user's recommended items with that user's target basket."""
    recalls = np.array(
        [np.isin(target, top).mean() for top, target in zip(recommended, targets, strict=True)]
    )
    return Metrics(hit=float((recalls > 0).mean()), recall=float(recalls.mean()))
