"""The HSTU recipe: how the data is split, and what a step trains on."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from megatron_dynemb.files import Location
from megatron_dynemb.layers.negatives import Negatives
from megatron_dynemb.recipes import log_flags
from megatron_dynemb.recipes.arrays import Ints, ranges
from megatron_dynemb.recipes.hstu.batches import Collator
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.evaluation import prior
from megatron_dynemb.recipes.hstu.evaluation.comparison import MOST_USERS
from megatron_dynemb.recipes.hstu.evaluation.evaluator import Evaluator
from megatron_dynemb.recipes.hstu.evaluation.metrics import measure
from megatron_dynemb.recipes.hstu.microbatch import Histories, Microbatch, Targets
from megatron_dynemb.recipes.hstu.model import Retriever
from megatron_dynemb.recipes.hstu.preparing import prepare
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.recipe import Evaluation, Place, Predict, examples_of_step
from megatron_dynemb.recipes.run.settings import RecipeError, TrainConfig

_VALIDATION_K, _VALIDATION_USERS = 10, 25_000
_WHY_THE_LOSS_RISES = "The loss rises as the table fills: its softmax is over the items met so far."


class Retrieval:
    """An example is a user with a basket to learn: one that is neither their first nor held out.

    A run that goes on from another learns, and holds out, only what that one has not learned.
    """

    criterion = f"ndcg@{_VALIDATION_K}"

    def __init__(
        self, config: HSTUConfig, training: TrainConfig, cache: Cache | None = None
    ) -> None:
        self.config, self.training = config, training
        prepared = prepare(config, training, cache or Cache())
        self._data, self._known = prepared.data, prepared.learned.clip(min=1)
        log_flags.check_times(config, training, has_times=self._data.has_times)
        self.description, self.fingerprint = prepared.description, prepared.fingerprint
        self._cache = prepared.cache
        self.why_the_loss_rises = None if training.init_from else _WHY_THE_LOSS_RISES
        self._unit = "basket" if config.task == "next-basket" else "event"
        self._prior_weight = config.prior_weight or 0.0
        histories = [Prefixes.whole(self._data.baskets)]
        for _ in range(training.held_out):
            histories.append(histories[-1].without_last(self._known))
        self._train_on(histories[-1])
        if training.held_out:
            tested = histories[-2:] if training.validate else histories[:2]
            self._evaluator = self._evaluator_of(*tested, at_most=MOST_USERS)
        if training.patience is not None:
            self._validator = self._evaluator_of(*histories[-2:], at_most=_VALIDATION_USERS)

    def _train_on(self, history: Prefixes) -> None:
        catalog, tokens = self._data.catalog, self._data.tokens(self.config)
        self._collator = Collator(history=history, catalog=catalog, tokens=tokens)
        self._lengths = history.lengths
        self._trainable_users = np.flatnonzero(self._lengths > self._known)
        self.examples = len(self._trainable_users)
        if not self.examples and self.training.init_from:
            raise RecipeError(
                f"no new {self._unit} that is left to train on follows an earlier one"
            )
        if not self.examples:
            needed = 2 + self.training.held_out
            problem = f"no user has {needed} {self._unit}s, so there is nothing to train on"
            if self.training.held_out:
                problem += ". --holdout none needs only 2"
            advice = ". Events of one time are one basket, unless you pass --task leave-one-out"
            raise RecipeError(problem + (advice if self.config.task == "next-basket" else ""))
        if self.config.evicts_by_time:
            self._item_times = history.item_times(catalog.items.keys)

    def _evaluator_of(self, longer: Prefixes, history: Prefixes, *, at_most: int) -> Evaluator:
        users = np.flatnonzero(longer.lengths > history.lengths)
        collator = replace(self._collator, history=history)
        return Evaluator(collator, users, at_most, self.config, self._cache)

    def build(self, place: Place) -> Retriever:
        arguments = self.config, self.training, self._collator.tokens, place
        if place.megatron is None or place.megatron.tensor_model_parallel_size == 1:
            return Retriever(*arguments)
        from megatron_dynemb.recipes.hstu.tensor_parallel import (
            TensorParallel,
        )  # It imports Megatron.

        return Retriever(*arguments, TensorParallel(place.megatron))

    def microbatches(self, model: Retriever, place: Place, step: int) -> list[Microbatch]:
        """Samples the global batch and keeps this rank's part, so the layout cannot change it.

        Collective over the ranks of the last stage, which draw the negatives.
        """
        config, size, seed = self.config, self.training.batch_size, self.training.seed
        drawn = examples_of_step(step, examples=self.examples, batch_size=size, seed=seed)
        users = self._trainable_users[drawn]
        users = users[np.argsort(self._lengths[users], kind="stable")]
        rng = np.random.default_rng([seed, step, 1])
        # A window has something to learn, if possible after half a window of context.
        latest = (self._lengths[users] - 1 - config.max_length).clip(min=0)
        earliest = (self._known[users] - 1 - config.max_length // 2).clip(0, latest)
        starts = rng.integers(earliest, latest + 1)
        lengths = (self._lengths[users] - 1).clip(max=config.max_length)
        if place.is_last_stage:
            keys, log_weights_BN = self._negatives(model, int(rng.integers(2**63)))
        microbatches = []
        for share in place.share_by(lengths):
            windows = users[share], starts[share], lengths[share]
            histories, targets = self._collator.for_training(*windows, mask_seen=config.mask_seen)
            targets = self._completed(targets, histories, *windows)
            negatives = None
            if place.is_last_stage:
                its = keys if config.shared_negatives else keys[share]
                negatives = Negatives(its, log_weights_BN[share]).without(histories.has(its))
            microbatches.append(Microbatch(histories, targets, negatives))
        return microbatches

    def _completed(
        self, targets: Targets, histories: Histories, users: Ints, starts: Ints, lengths: Ints
    ) -> Targets:
        """Adds what an update leaves out, and the times that eviction goes by."""
        if self.training.init_from:
            is_new_S = ranges(starts + 1, lengths) >= np.repeat(self._known[users], lengths)
            targets = replace(targets, learning=torch.from_numpy(np.flatnonzero(is_new_S)))
        if self.config.evicts_by_time:
            items = self._data.catalog.items.rows(histories.own.values.numpy())
            history = self._collator.history
            times = {"own": self._item_times[items], "users": history.last_seconds(users)}
            targets = replace(targets, scores={n: torch.from_numpy(t) for n, t in times.items()})
        return targets

    def _negatives(self, model: Retriever, seed: int) -> Negatives:
        """There are none before the first step, whose softmax has the own items alone."""
        softmax, size = model.head.softmax, self.training.batch_size
        if not self.config.shared_negatives:
            return softmax.draw(size, seed=seed)
        if softmax.table.num_rows() <= self.config.negatives:
            shared = Negatives.stored_in(softmax.table)
        else:
            shared = softmax.draw_shared(seed=seed)
        return Negatives(shared.keys, shared.log_weights.expand(size, -1))

    def validate(self, predict: Predict, place: Place) -> dict[str, float]:
        """Scores the model without the prior."""
        [lists] = self._validator.recommend(predict, place, _VALIDATION_K)
        return measure(lists, self._validator.targets, _VALIDATION_K)

    def calibrate(self, predict: Predict, place: Place) -> None:
        """Finds the prior's weight, unless it is given."""
        if self.config.prior and self.config.prior_weight is None:
            answers = self._validator.recommend(predict, place, _VALIDATION_K, prior.WEIGHTS)
            targets = self._validator.targets
            scores = [measure(lists, targets, _VALIDATION_K)[self.criterion] for lists in answers]
            self._prior_weight = prior.WEIGHTS[int(np.argmax(scores))]

    def evaluate(self, predict: Predict, place: Place) -> Evaluation:
        measured = (
            f"Ranking all {'unseen ' if self.config.exclude_seen else ''}items for the "
            f"{'second-last' if self.training.validate else 'last'} {self._unit} of "
            f"{len(self._evaluator.users):,} users{', a sample' * self._evaluator.is_sample}"
        )
        return self._evaluator.evaluate(predict, place, measured, self._prior_weight)

    def on_all_data(self) -> Self:
        whole = copy.copy(self)
        whole._train_on(Prefixes.whole(self._data.baskets))
        return whole

    def export(self, folder: Location) -> None:
        self._data.export(folder)
        if self.config.prior:
            history, keys = Prefixes.whole(self._data.baskets), self._data.catalog.items.keys
            counts = prior.cached(history, keys, self._cache) if self._prior_weight else None
            prior.export(self._prior_weight, counts, folder)
