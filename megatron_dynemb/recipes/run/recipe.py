"""The interface through which `loop.run` trains, evaluates, resumes and exports a model."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from megatron_dynemb.files import Location
from megatron_dynemb.recipes.disk_arrays import blocks

Indices = NDArray[np.int64]

Scores = dict[str, dict[str, float]]
"""Metrics by name, for the model first and then for each baseline."""

Predict = Callable[[Sequence[Any]], list[list[Any]]]
"""Runs microbatches through the whole model in evaluation mode. Collective over all ranks, which
pass equally many. Every rank gets the outputs of each data-parallel rank, on the CPU."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    measured: str
    """A line that says what was measured."""
    scores: Scores
    errors: Scores = dataclasses.field(default_factory=dict)
    """The scores' standard errors, if they are known."""
    remarks: Sequence[str] = ()
    parts: Sequence["Evaluation"] = ()
    """The same for groups of what was measured, such as new users."""


def verdict(name: str, baseline: str, metric: str, lead: float, error: float) -> str:
    if lead == 0:
        return f"{name} ties with {baseline} in {metric}."
    line = (
        f"{name} {'beats' if lead > 0 else 'LOSES to'} {baseline} by {abs(lead):.4f} ±{error:.4f}"
    )
    doubt = ", which chance could explain" if abs(lead) < 2 * error else ""
    return f"{line} in {metric}{doubt}."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """This rank's pipeline stage and data-parallel rank. The default is a single process."""

    stage: int = 0
    stages: int = 1
    data_rank: int = 0
    data_ranks: int = 1
    microbatches: int = 1
    megatron: Any = None
    """The `TransformerConfig`, for Megatron's parallel layers."""

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def share_of(self, examples: Indices) -> list[Indices]:
        """Splits this rank's part of a step's examples into microbatches of equal counts."""
        own = examples[self.data_rank :: self.data_ranks]
        cuts = [len(own) * i // self.microbatches for i in range(self.microbatches + 1)]
        return [own[start:stop] for start, stop in itertools.pairwise(cuts)]

    def share_by(self, tokens: Indices) -> list[Indices]:
        """Returns the examples of this rank's microbatches, given each example's tokens.

        Ranks differ by at most the longest example's tokens. A rank's microbatches have similar
        numbers of tokens too, and each has examples of similar length, at least one.
        """
        # The longest go first, to ranks 0, 1, 2, then 2, 1, 0, and so on.
        turns, ranks = np.divmod(np.arange(len(tokens)), self.data_ranks)
        ranks = np.where(turns % 2, self.data_ranks - 1 - ranks, ranks)
        own = np.argsort(-tokens, kind="stable")[ranks == self.data_rank]
        ends, cuts = np.cumsum(tokens[own]), [0]
        for left in range(self.microbatches, 1, -1):
            before = ends[cuts[-1] - 1] if cuts[-1] else 0
            nearest = np.abs(ends - before - (ends[-1] - before) / left).argmin() + 1
            cuts.append(int(np.clip(nearest, cuts[-1] + 1, len(own) - left + 1)))
        return np.split(own, cuts[1:])


class Recipe(Protocol):
    """A model with its data. The loop calls each method on every rank, unless it says otherwise.

    An entry in `recipes/registry.py` makes a recipe available to `dynemb train --model`.

    A microbatch is a tensor, or a dataclass, tuple, list or dict of microbatches and other values.
    The loop moves its tensors to the device.
    """

    description: str
    """A summary of the data, which the run prints first."""
    fingerprint: str
    """A hash of the data. A run refuses to resume if it has changed."""
    examples: int
    """The number of examples in an epoch."""
    why_the_loss_rises: str | None
    """Is printed if it does so in the first epochs."""

    def build(self, place: Place) -> nn.Module:
        """Builds this stage on the CPU. A parameter must have the same name in every layout.

        It is called as `model(microbatch, received)`, with None or the output of the stage before,
        which has three dimensions. The last stage returns a loss for each prediction in training
        mode, and in evaluation mode its predictions: a tensor, or a tuple of them.

        If it has `prefetch(microbatch, *, next_step)`, that call's handle is a third argument.
        """

    def microbatches(self, model: Any, place: Place, step: int) -> Sequence[Any]:
        """Returns this rank's `place.microbatches` microbatches of a step, counted from 1.

        They must not depend on earlier calls, so that a resumed run gets the same ones.
        """

    def evaluate(self, predict: Predict, place: Place) -> Evaluation:
        """Scores the validation split if `TrainConfig.validate` is set, and else the test split."""

    def export(self, folder: Location) -> None:
        """On rank 0 alone: writes what serving needs besides the tables and the dense weights."""


class ValidatingRecipe(Recipe, Protocol):
    """One whose `RecipeConfig` accepts `patience` and `holdout`.

    With `patience` it holds out a validation split, also under `holdout="none"`. There that split
    is the last of the data, and the one that `evaluate` scores.
    """

    criterion: str
    """The metric of `validate` that must rise."""

    def validate(self, predict: Predict, place: Place) -> dict[str, float]:
        """Returns the model's metrics on the validation split."""

    def calibrate(self, predict: Predict, place: Place) -> None:
        """Fits on the validation split what training leaves open, for `evaluate` and `export`."""

    def on_all_data(self) -> Self:
        """Returns the calibrated recipe with nothing held out."""


@runtime_checkable
class ProgressiveRecipe(Protocol):
    """A recipe that can score its examples before it learns from them."""

    windows: list[dict[str, Any]]
    """What `score_ahead` has found so far, as plain values. Checkpoints carry it."""

    def score_ahead(self, step: int, predict: Predict, place: Place) -> dict[str, float] | None:
        """Returns the model's metrics on the window that begins after this step, if one does."""

    def summary_of_windows(self) -> Evaluation | None:
        """Is the result of a run that holds nothing out."""


def examples_of_step(step: int, *, examples: int, batch_size: int, seed: int) -> Indices:
    """Returns a step's examples. Each epoch's shuffle comes from the seed, so it has no state."""
    epochs, places = np.divmod(np.arange((step - 1) * batch_size, step * batch_size), examples)
    return np.concatenate(
        [
            _shuffled(examples, seed, int(epoch))[places[epochs == epoch]]
            for epoch in np.unique(epochs)
        ]
    )


@functools.lru_cache(maxsize=1)
def _shuffled(examples: int, seed: int, epoch: int) -> Indices:
    return np.random.default_rng([seed, epoch]).permutation(examples)


def fingerprint_of(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        for (block,) in blocks(array):
            digest.update(np.ascontiguousarray(block).data)
    return digest.hexdigest()[:16]


def to_device(value: Any, device: torch.device) -> Any:
    """Copies a microbatch or a prediction, with its tensors moved to the device."""
    if isinstance(value, Tensor):
        return value.to(device)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **to_device(vars(value), device))
    if isinstance(value, dict):
        return {name: to_device(each, device) for name, each in value.items()}
    if isinstance(value, tuple | list):
        parts = [to_device(each, device) for each in value]
        return getattr(value, "_make", type(value))(parts)
    return value
