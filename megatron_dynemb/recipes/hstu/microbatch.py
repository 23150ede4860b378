"""What the model takes: packed histories, with their targets or with what may be ranked.

A history's "own" items get exact logits. They are those that occur in it or in its targets, and in
ranking also the candidates of a prior.

Shapes: B histories, S baskets of all of them, U own items of all of them, E purchases, N negatives
of one history, W weights of the prior, M own items of the history that has most.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import megatron_dynemb as de
from megatron_dynemb.layers.negatives import Negatives
from megatron_dynemb.recipes.hstu.buckets import Padding
from megatron_dynemb.recipes.hstu.tokens import TokenOrder


@dataclass(frozen=True, kw_only=True)
class Histories:
    """What the model reads of a microbatch. Its paddings all have the same buckets."""

    seconds_S: Tensor
    features: dict[str, Tensor | de.Jagged]
    order: TokenOrder
    own: de.Jagged
    """Each history's own items, in ascending order."""
    histories_S: Tensor
    by_history: Padding
    by_basket: Padding
    by_own_item: Padding
    taken: list[Tensor]
    """For each bucket, the purchases as flat indices into [history, basket, own item]."""

    def has(self, keys: Tensor) -> Tensor:
        """Returns which negatives are each history's own, as BN.

        `keys` has a list for each history, or one ascending list of distinct keys for all.
        """
        own_U, offsets = self.own.values.to(keys.device), self.own.offsets.to(keys.device)
        most, count = max(width for _, width in self.by_own_item.shapes), keys.shape[-1]
        steps_M = torch.arange(most, device=keys.device)
        own_BM = own_U[torch.minimum(offsets[:-1, None] + steps_M, offsets[1:, None] - 1)]
        if keys.dim() == 2:
            places_BN = torch.searchsorted(own_BM, keys.contiguous()).clamp_(max=most - 1)
            return own_BM.gather(1, places_BN) == keys
        # Own items are far fewer than negatives, so they do the searching.
        places_BM = torch.searchsorted(keys, own_BM)
        missed_BM = torch.searchsorted(keys, own_BM, right=True) == places_BM
        hits = own_BM.new_zeros(len(own_BM), count + 1, dtype=torch.bool)
        return hits.scatter_(1, places_BM.masked_fill(missed_BM, count), True)[:, :count]


@dataclass(frozen=True, kw_only=True)
class Targets:
    """The purchases that each basket's state must predict."""

    places: list[Tensor]
    """As `Histories.taken`. The next two fields follow their order."""
    baskets_E: Tensor
    weights_E: Tensor
    """They add up to 1 for each basket."""
    until_U: Tensor
    """An own item is in the softmax of the baskets before this one of its history."""
    learning: Tensor | None = None
    """Indices into S of the baskets whose losses count, if not all do."""
    scores: dict[str, Tensor] | None = None
    """For tables that evict by time: the latest second in the data of each id, by feature."""


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """What may be recommended after each history."""

    k: int
    last_B: Tensor
    """Each history's last basket, as an index into S."""
    excluded: de.Jagged
    """The items that the table must not rank: the own ones, and maybe all that the user has had."""
    own_BM: Tensor
    """Indices into U."""
    bonus_BWM: Tensor
    """Is added to own logits, for each weight of the prior. -inf is padding, or a seen item."""
    search: Callable[..., de.TopK] | None = None
    """Stands in for the softmax head's `topk`."""


@dataclass(frozen=True)
class Microbatch:
    """It is no tuple, since Megatron's `Float16Module` would cast the floats in one."""

    histories: Histories
    task: Targets | Ranking
    negatives: Negatives | None = None
    """Only the last stage of a training step has them."""
