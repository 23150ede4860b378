"""Makes lists of keys from one state of a model. It knows nothing of ids, threads or files."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import megatron_dynemb as de
from megatron_dynemb.recipes.arrays import Ints, find
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.disk_arrays import release_pages
from megatron_dynemb.recipes.hstu.batches import NO_PRIOR, Collator, cuts_for_ranking
from megatron_dynemb.recipes.hstu.evaluation import prior
from megatron_dynemb.recipes.hstu.microbatch import Microbatch
from megatron_dynemb.recipes.hstu.model import Retriever
from megatron_dynemb.recipes.hstu.serving.index import ItemIndex
from megatron_dynemb.recipes.hstu.serving.run import FinishedRun
from megatron_dynemb.recipes.logs import Catalog
from megatron_dynemb.recipes.prefixes import Prefixes


@dataclass(frozen=True, kw_only=True)
class Request:
    k: int
    exclude_seen: bool
    with_prior: bool = True
    allowed: Ints | None = None
    banned: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    def permits(self, keys: Ints) -> NDArray[np.bool_]:
        is_banned = np.isin(keys, self.banned)
        return ~is_banned if self.allowed is None else np.isin(keys, self.allowed) & ~is_banned


class Ranked(NamedTuple):
    """One list, best first."""

    keys: Ints
    scores: NDArray[np.float32]
    source: str = "model"


class Lister:
    """`added` has items that are to be recommended by their categories until they have rows."""

    def __init__(self, run: FinishedRun, model: Retriever, added: Catalog | None = None) -> None:
        self.run, self.model, self.catalog = run, model, run.data.catalog
        self.index = self.trained = ItemIndex.of(model.head.softmax)
        self.added = added and added.of_items(
            np.flatnonzero(find(self.index.keys_N, added.items.keys) < 0)
        )
        if self.added is not None:
            self.catalog = self.catalog.merged(self.added)
            self.index = self.index_with(self.added.items.keys)

    def index_with(self, keys: Ints) -> ItemIndex:
        """Adds those of these items that have no vector yet, and categories to get one from."""
        lacks = (self.catalog.items.rows(keys) >= 0) & (find(self.index.keys_N, keys) < 0)
        return self.index.joined(self.trained.by_categories(self.catalog, np.unique(keys[lacks])))

    def index_for(self, request: Request) -> ItemIndex:
        index = self.index if request.allowed is None else self.index_with(request.allowed)
        return index.only(request.permits(index.keys_N))

    def with_items(self, items: Catalog) -> "Lister":
        return Lister(
            self.run, self.model, items if self.added is None else self.added.merged(items)
        )

    def lists(self, histories: Prefixes, users: Ints, request: Request) -> Iterator[Ranked]:
        """Yields a list for each user. One whose number is -1 gets the popular items."""
        index = self.index_for(request)
        popular = self._popular(request) if (users < 0).any() else None
        lists = (
            each
            for batch in self._batches(histories, users[users >= 0])
            for each in self._ranked(histories, batch, request, index)
        )
        return (popular if popular and user < 0 else next(lists) for user in users)

    @torch.no_grad()
    def queries(self, histories: Prefixes, users: Ints) -> Tensor:
        collator, queries = self._collator(histories), [self.index.vectors_ND[:0]]
        for batch in self._batches(histories, users):
            length = self.run.config.max_length
            inputs, ranking = collator.for_ranking(batch, length, k=1, exclude_seen=False)
            queries.append(self.model.queries(inputs, ranking.last_B))
        return torch.cat(queries)

    def histories_of(
        self, *, users: Ints, baskets: Ints, seconds: Ints, items: Ints, actions: Ints | None = None
    ) -> Baskets:
        """Groups events that the run has not seen. Those of items that it does not know go."""
        usual = self.run.usual_action
        if usual is None or actions is None:
            actions = None if usual is None else np.full(len(items), usual)
        kept = self.catalog.items.rows(items) >= 0
        return Baskets.from_events(
            users=users[kept],
            baskets=baskets[kept],
            seconds=seconds[kept],
            items=items[kept],
            actions=None if actions is None else actions[kept],
        )

    def _collator(self, histories: Prefixes) -> Collator:
        return Collator(history=histories, catalog=self.catalog, tokens=self.run.tokens)

    def _batches(self, histories: Prefixes, users: Ints) -> Iterator[Ints]:
        if len(users):
            cuts = cuts_for_ranking(histories.lengths[users], self.run.config.max_length)
            for batch in filter(len, np.split(users, cuts)):
                yield batch
                release_pages()

    @torch.no_grad()
    def _ranked(
        self, histories: Prefixes, users: Ints, request: Request, index: ItemIndex
    ) -> list[Ranked]:
        run, new, candidates = self.run, request.exclude_seen, NO_PRIOR
        if weight := run.prior_weight * request.with_prior:
            votes = run.covisitation.votes(histories, users, prior.CANDIDATES, new=new)
            candidates = prior.prior_of(votes)
        inputs, ranking = self._collator(histories).for_ranking(
            users,
            run.config.max_length,
            k=request.k,
            exclude_seen=new,
            prior=candidates,
            weights=[weight],
        )

        def search(queries: Tensor, k: int, *, exclude: de.Jagged) -> de.TopK:
            return index.search(self.model.head.softmax.scale_queries(queries), k, exclude)

        is_out_BM = torch.from_numpy(~request.permits(inputs.own.values.numpy()))[ranking.own_BM]
        bonus_BWM = ranking.bonus_BWM.masked_fill(is_out_BM[:, None], -torch.inf)
        best = self.model(Microbatch(inputs, replace(ranking, bonus_BWM=bonus_BWM, search=search)))
        return filled(best[0][:, 0], best[1][:, 0])

    def _popular(self, request: Request) -> Ranked:
        """An item's score is the logarithm of its share of the events."""
        keys = self._popular_keys[request.permits(self._popular_keys)][: request.k]
        shares = self.run.popularity.of(keys) / len(self.run.data.baskets.items)
        return Ranked(keys, np.log(shares).astype(np.float32), "popular")

    @cached_property
    def _popular_keys(self) -> Ints:
        ranked = self.run.popularity.ranked
        return ranked[find(self.trained.keys_N, ranked) >= 0]


def filled(keys_BK: Tensor, scores_BK: Tensor) -> list[Ranked]:
    """Cuts each list where its scores become `-inf`."""
    lengths = (scores_BK > -torch.inf).sum(1).tolist()
    rows = zip(keys_BK.numpy(), scores_BK.numpy(), lengths, strict=True)
    return [Ranked(keys[:length], scores[:length]) for keys, scores, length in rows]
