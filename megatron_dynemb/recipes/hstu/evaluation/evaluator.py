"""Ranks the items for held-out baskets with the model in training, beside the baselines."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.disk_arrays import release_pages, spans
from megatron_dynemb.recipes.hstu.batches import NO_PRIOR, Collator, cuts_for_ranking
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.evaluation import prior
from megatron_dynemb.recipes.hstu.evaluation.baselines import Popularity, all_baselines
from megatron_dynemb.recipes.hstu.evaluation.comparison import (
    MODEL,
    WITHOUT_PRIOR,
    compare,
    some_of,
)
from megatron_dynemb.recipes.hstu.evaluation.covisitation import CoVisitation, Votes
from megatron_dynemb.recipes.hstu.microbatch import Microbatch
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.recipe import Evaluation, Place, Predict
from megatron_dynemb.recipes.run.settings import RecipeError

_MICROBATCHES_AT_ONCE, _USERS_AT_ONCE = 8, 1024


class Evaluator:
    """The model and the baselines all see the collator's history, and nothing else.

    Args:
        users: Each has a basket after that history. `at_most` of them are evaluated.
    """

    def __init__(
        self, collator: Collator, users: Ints, at_most: int, config: HSTUConfig, cache: Cache
    ) -> None:
        self._collator, self._config, self._cache = collator, config, cache
        self.is_sample, users = len(users) > at_most, users[some_of(len(users), at_most)]
        targets = [self._target(u) for s in spans(len(users), _USERS_AT_ONCE) for u in users[s]]
        self.users = users[[len(each) > 0 for each in targets]]
        self.targets = [each for each in targets if len(each)]
        if not self.targets:
            raise RecipeError("with --exclude-seen nothing is left to predict: no last item is new")

    def recommend(
        self, predict: Predict, place: Place, k: int, weights: Sequence[float] = (0.0,)
    ) -> list[list[Ints]]:
        """Returns for each weight of the prior the `k` best items of each user. Collective."""
        shares, ranks = self._shares(place), place.data_ranks
        best: dict[int, list[Ints]] = {}
        for start in range(0, len(shares), _MICROBATCHES_AT_ONCE * ranks):
            some = shares[start : start + _MICROBATCHES_AT_ONCE * ranks]
            batches = [self._microbatch(s, k, weights) for s in some[place.data_rank :: ranks]]
            for rank, outputs in enumerate(predict(batches)):
                for share, output in zip(some[rank::ranks], outputs, strict=True):
                    for user, keys_WK, scores_WK in zip(
                        share, *map(np.asarray, output), strict=True
                    ):
                        best[user] = [*map(np.compress, scores_WK > -np.inf, keys_WK)]
        return [[best[user][w] for user in range(len(best))] for w in range(len(weights))]

    def evaluate(self, predict: Predict, place: Place, measured: str, weight: float) -> Evaluation:
        """Collective over all ranks."""
        config, k = self._config, self._config.top_k
        weights = {MODEL: weight, WITHOUT_PRIOR: 0.0} if config.prior else {MODEL: 0.0}
        own = zip(weights, self.recommend(predict, place, k, [*weights.values()]), strict=True)
        evaluation = compare(measured, dict(own) | self._baselines, self.targets, k)
        remarks = [*evaluation.remarks]
        if config.prior:
            remarks.append(f"The co-visitation prior has the weight {weight:g}.")
        if config.exclude_seen:
            remarks.append("No target is among the user's own items, so own most bought scores 0.")
        return replace(evaluation, remarks=remarks)

    def _target(self, user: int) -> Ints:
        history = self._collator.history
        target = history.next_basket(user)
        if not self._config.exclude_seen:
            return target
        return target[~np.isin(target, history.items_of(user))]

    def _shares(self, place: Place) -> list[Ints]:
        """Cuts the users, as places in `users`, into equally many microbatches for each rank."""
        lengths = self._collator.history.lengths[self.users]
        order = np.argsort(lengths, kind="stable")
        cuts = cuts_for_ranking(lengths[order], self._config.max_length, place.data_ranks)
        shares = np.split(order, cuts)
        return [share if len(share) else order[:1] for share in shares]

    def _microbatch(self, places: Ints, k: int, weights: Sequence[float]) -> Microbatch:
        histories, ranking = self._collator.for_ranking(
            self.users[places],
            self._config.max_length,
            k=k,
            exclude_seen=self._config.exclude_seen,
            prior=prior.prior_of(self._votes.of(places)) if any(weights) else NO_PRIOR,
            weights=weights,
        )
        release_pages()
        return Microbatch(histories, ranking)

    @functools.cached_property
    def _covisitation(self) -> CoVisitation:
        return prior.cached(self._collator.history, self._collator.catalog.items.keys, self._cache)

    @functools.cached_property
    def _votes(self) -> Votes:
        count, new = max(prior.CANDIDATES, self._config.top_k), self._config.exclude_seen
        return self._covisitation.votes(self._collator.history, self.users, count, new=new)

    @functools.cached_property
    def _baselines(self) -> dict[str, list[Ints]]:
        popularity = Popularity(self._covisitation.keys, self._covisitation.counts)
        history, k, new = self._collator.history, self._config.top_k, self._config.exclude_seen
        return all_baselines(history, popularity, self._votes, self.users, k, new=new)
