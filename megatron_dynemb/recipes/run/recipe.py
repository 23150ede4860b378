"""What a model provides, so that `loop.run` can train, evaluate, resume and export it."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Indices = NDArray[np.int64]

Scores = dict[str, dict[str, float]]
"""Metrics by name, for the model first and then for each baseline."""

Predict = Callable[[Sequence[Any]], list[list[Any]]]
"""Runs microbatches through the whole model in evaluation mode. Collective over all ranks, which
pass equally many. Every rank gets the outputs of each data-parallel rank, on the CPU."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """Which part of the model and of the data is this rank's. The default is all of both."""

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
        """This rank's microbatches of a step. Ranks take turns, so a sorted step is fair to all."""
        own = examples[self.data_rank :: self.data_ranks]
        cuts = [len(own) * i // self.microbatches for i in range(self.microbatches + 1)]
        return [own[start:stop] for start, stop in itertools.pairwise(cuts)]


class Recipe(Protocol):
    """A model with its data. The loop calls each method on every rank, unless it says otherwise.

    A microbatch is a tensor, or a dataclass, tuple, list or dict of microbatches and other values.
    The loop moves its tensors to the device.
    """

    description: str
    """What the data is, to be printed."""
    fingerprint: str
    """Changes with the data, so that no run resumes on other data."""
    examples: int
    """The size of an epoch."""

    def build(self, place: Place) -> nn.Module:
        """This stage's part, on the CPU. A parameter has the same name in every layout.

        It is called as `model(microbatch, received)`, with None or the output of the stage before,
        which has three dimensions. The last stage returns a loss for each prediction in training
        mode, and in evaluation mode its predictions: a tensor, or a tuple of them.
        """

    def microbatches(self, model: Any, place: Place, step: int) -> Sequence[Any]:
        """`place.microbatches` of them. They depend on the step, from 1, and on no earlier call."""

    def evaluate(self, predict: Predict, place: Place) -> tuple[str, Scores]:
        """A line on what is measured, and the scores. The split follows `TrainConfig.validate`."""

    def export(self, folder: Path) -> None:
        """On rank 0 alone: writes what serving needs besides the tables and the dense weights."""


def examples_of_step(step: int, *, examples: int, batch_size: int, seed: int) -> Indices:
    """A step's part of an endless run of shuffled epochs, so a resumed run needs no saved state."""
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
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def moved(value: Any, device: torch.device) -> Any:
    """A microbatch or a prediction, with its tensors on the device."""
    if isinstance(value, Tensor):
        return value.to(device)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **moved(vars(value), device))
    if isinstance(value, dict):
        return {name: moved(each, device) for name, each in value.items()}
    if isinstance(value, tuple | list):
        parts = [moved(each, device) for each in value]
        return getattr(value, "_make", type(value))(parts)
    return value
