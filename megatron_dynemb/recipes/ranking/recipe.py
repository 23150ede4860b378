"""A ranker with its examples: their split, their order and their scores."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_dynemb.files import Location, locate
from megatron_dynemb.recipes import disk_arrays, log_flags
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.ranking.config import HstuRankConfig, RankConfig
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.preparing import prepare
from megatron_dynemb.recipes.ranking.evaluation import comparison
from megatron_dynemb.recipes.ranking.evaluation.baselines import PASSES, Baselines
from megatron_dynemb.recipes.ranking.models import building
from megatron_dynemb.recipes.ranking.models.shared import Microbatch, RankingModel
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.recipe import Evaluation, Place, Predict, examples_of_step
from megatron_dynemb.recipes.run.settings import RecipeError, TrainConfig

_RUN_OF_A_USER, _MOST_RUNS = 16, 1 << 22
_PREDICTED_AT_ONCE, _ROWS_TO_SORT = 2048, 1 << 20


class Ranking:
    """An example is a row. The last ones in time are held out."""

    why_the_loss_rises: str | None = None

    def __init__(
        self, config: RankConfig, training: TrainConfig, cache: Cache | None = None
    ) -> None:
        self.config, self.training = config, training
        prepared = prepare(config, training, cache or Cache())
        self._memory, self._name = prepared.memory, building.name_of(config)
        log_flags.check_times(config, training, has_times="time" in self._memory.schema.roles)
        self.description, self.fingerprint = prepared.description, prepared.fingerprint
        size = math.ceil(config.held_out * len(prepared.examples))
        self.examples = len(prepared.examples) - size * training.held_out
        if self.examples < 1:
            raise RecipeError("no example is left to train on, besides those that are held out")
        self._trained = prepared.examples[: self.examples]
        self._held_out = prepared.examples[self.examples : self.examples + size]
        self._steps = training.steps_for(self.examples)
        if config.order == "time" and self._steps > (
            most := math.ceil(self.examples / training.batch_size)
        ):
            raise RecipeError(f"--order time is one pass, which is {most:,} steps")
        self._by_user = None
        if config.order == "shuffled" and isinstance(config, HstuRankConfig):
            folder = prepared.cache.entry("by-user", self.examples, self._write_order_by_user)
            self._by_user = disk_arrays.map_folder(folder)["order"]
        self._baselines, self._learned = Baselines(self._memory), 0
        if training.init_from:
            self._baselines.load(RunFolder(locate(training.init_from)).export)
        self.windows: list[dict[str, Any]] = []

    def build(self, place: Place) -> RankingModel:
        self._model = building.build(self.config, self._memory, place, training=self.training)
        return self._model

    def microbatches(self, model: RankingModel, place: Place, step: int) -> Sequence[Microbatch]:
        size = self.training.batch_size
        if self.config.order == "time":
            return self._shared_out(self._trained[(step - 1) * size : step * size], place, step)
        # Runs of examples are shuffled. A user's run shares a history, and the runs fit in memory.
        run = max(1 if self._by_user is None else _RUN_OF_A_USER, self.examples // _MOST_RUNS)
        run, seed = math.gcd(size, 1 << run.bit_length() - 1), self.training.seed
        runs = math.ceil(self.examples / run)
        drawn = examples_of_step(step, examples=runs, batch_size=size // run, seed=seed)
        places = (drawn[:, None] * run + np.arange(run)).ravel() % self.examples
        chosen = places if self._by_user is None else self._by_user[places]
        return self._shared_out(self._trained[chosen], place, step)

    def score_ahead(self, step: int, predict: Predict, place: Place) -> dict[str, float] | None:
        ends = self._window_ends()
        begins = step in ends[:-1] if step else self.training.init_from is not None
        if self.config.order != "time" or not begins:
            return None
        start, stop = self.training.batch_size * np.array([step, ends[ends > step][0]])
        window = self._trained[start:stop]
        evaluations = self._compare("a window", window, predict, place, learned=int(start))
        self.windows.append({"examples": len(window), "scores": [e.scores for e in evaluations]})
        own, *_ = (scores := evaluations[0].scores).values()
        return own | {f"{n}'s AUC": e["AUC"] for n, e in [*scores.items()][-1:] if "AUC" in e}

    def summary_of_windows(self) -> Evaluation | None:
        if not self.windows:
            return None
        return comparison.as_one(comparison.over_windows(self.windows, self._memory.schema))

    def evaluate(self, predict: Predict, place: Place) -> Evaluation:
        """Collective over all ranks."""
        what = (
            "the examples before the test split" if self.training.validate else "the last examples"
        )
        evaluations = self._compare(what, self._held_out, predict, place, learned=self.examples)
        if self.windows:
            evaluations += comparison.over_windows(self.windows, self._memory.schema)
        return comparison.as_one(evaluations)

    def export(self, folder: Location) -> None:
        last = (
            self._held_out[:1].seconds_N - 1
            if self.training.held_out
            else [self._memory.last_second]
        )
        replace(self._memory, last_learned=int(last[0])).export(folder)
        self._teach_baselines(self.examples)
        self._baselines.export(folder)

    def _compare(
        self, what: str, examples: Examples, predict: Predict, place: Place, *, learned: int
    ) -> list[Evaluation]:
        """Every rank gets all ranks' logits, so the metrics are exact."""
        order, logits_NL = (
            np.argsort(examples.users_N, kind="stable"),
            np.empty(examples.labels_NL.shape),
        )
        at_once = replace(place, microbatches=1)
        for span in disk_arrays.spans(len(examples), _PREDICTED_AT_ONCE * place.data_ranks):
            outputs = predict(self._shared_out(examples[order[span]], at_once))
            logits_NL[order[span]] = torch.cat([each for (each,) in outputs]).numpy()
        self._teach_baselines(learned)
        logits = comparison.with_baselines(self._name, logits_NL, self._baselines, examples)
        return comparison.compare(what, logits, examples, self._memory.schema)

    def _teach_baselines(self, until: int) -> None:
        """In time order they go window by window, so that a resumed run gets the same."""
        size, is_one_pass = self.training.batch_size, self.config.order == "time"
        for end in (*(size * self._window_ends() if is_one_pass else ()), until):
            if self._learned < end <= until:
                examples = self._trained[self._learned : end]
                self._baselines.learn(examples, passes=1 if is_one_pass else PASSES)
                self._learned = int(end)

    def _window_ends(self) -> Ints:
        """Returns the last step of each window."""
        return np.unique(self._steps * np.arange(1, self.config.windows + 1) // self.config.windows)

    def _shared_out(self, examples: Examples, place: Place, step: int = 0) -> list[Microbatch]:
        """Cuts consecutive examples among the ranks, and this rank's into microbatches."""
        count, first = place.data_ranks * place.microbatches, place.data_rank * place.microbatches
        cuts = len(examples) * np.arange(first, first + place.microbatches + 1) // count
        return [
            self._model.microbatch(
                examples[start : max(stop, start + 1)], size=int(stop - start), step=step
            )
            for start, stop in itertools.pairwise(cuts)
        ]

    def _write_order_by_user(self, folder: Path) -> None:
        users, order = self._trained.users_N, disk_arrays.Spool()
        splitters = disk_arrays.splitters_of(users, _ROWS_TO_SORT)
        columns: list[Ints] = [users, disk_arrays.numbered(self.examples)]
        for its_users, numbers in disk_arrays.partitioned(users, splitters, columns):
            order.append(numbers[its_users.argsort(kind="stable")])
        disk_arrays.save_folder(folder, {"order": order.finish()})
