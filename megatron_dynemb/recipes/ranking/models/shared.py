"""What the two rankers have in common: their tables, and the way from logits to losses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb.recipes.arrays import Ints, offsets_of
from megatron_dynemb.recipes.ranking.config import RankConfig
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.memory import Memory
from megatron_dynemb.recipes.ranking.features import CATEGORIES, Bag
from megatron_dynemb.recipes.run.settings import TrainConfig

OUTCOMES = "outcomes"
_TYPICAL_GRADIENT = 0.25
_ODD = 0x5851F42D4C957F2D


@dataclass(frozen=True, kw_only=True)
class Microbatch:
    inputs: Any
    """The model's own."""
    labels_NL: Tensor
    size: int
    """The examples after so many only stand in, since a rank must have some."""
    step: int


class RankingModel(nn.Module):
    """Has a bag `f0`, `f1` and so on for each of `tables`. Calls are collective over its stage."""

    def __init__(self, config: RankConfig, tables: Sequence[str], *, training: TrainConfig) -> None:
        super().__init__()
        self.config, self._tables, self._seed = config, tables, training.seed
        self._count: bool | dict[str, bool] = True
        made = {name: self._table(name, training) for name in dict.fromkeys(tables)}
        bags: Any = {f"f{at}": de.EmbeddingBag(made[name]) for at, name in enumerate(tables)}
        self.lookup = de.EmbeddingCollection(bags) if bags else None

    def remember(self, memory: Memory) -> None:
        """Takes the histories and the categories that later microbatches are made with."""
        raise NotImplementedError

    def collate(self, examples: Examples) -> Any:
        """Returns `Microbatch.inputs`, whose `features` and `scores` are for the lookup."""
        raise NotImplementedError

    def microbatch(
        self, examples: Examples, *, size: int | None = None, step: int = 0
    ) -> Microbatch:
        labels_NL = torch.from_numpy(np.ascontiguousarray(examples.labels_NL))
        size = len(examples) if size is None else size
        return Microbatch(inputs=self.collate(examples), labels_NL=labels_NL, size=size, step=step)

    def prefetch(self, microbatch: Microbatch, *, next_step: bool) -> de.PrefetchHandle:
        assert self.lookup is not None
        return self.lookup.prefetch(**self._arguments(microbatch), next_step=next_step)

    def _arguments(self, microbatch: Microbatch) -> dict[str, Any]:
        """An example that stands in is no use of its ids."""
        inputs = microbatch.inputs
        if not microbatch.size:
            return {"features": inputs.features, "count": False}
        return {"features": inputs.features, "count": self._count, "scores": inputs.scores}

    def _table(self, name: str, training: TrainConfig) -> de.Table:
        options = self.config.table_options(of_ids=name not in (CATEGORIES, OUTCOMES))
        # Adagrad starts as if it had seen one example's gradient, so a rare id moves less far.
        first_squares = (_TYPICAL_GRADIENT / training.batch_size) ** 2
        rule = de.RowWiseAdagrad(lr=self.config.table_lr, initial_accumulator_value=first_squares)
        dim, seed = self.config.dim, training.seed
        return de.Table(name, dim, seed=seed, optimizer=rule, missing="zeros", **options)

    def _look_up(
        self, microbatch: Microbatch, prefetched: de.PrefetchHandle | None, **options: bool
    ) -> Any:
        assert self.lookup is not None
        if prefetched is not None:
            return self.lookup(prefetched, **options)
        return self.lookup(**self._arguments(microbatch), **options)

    def _without_some_users(self, rows_NJD: Tensor, keys_N: Tensor, step: int) -> Tensor:
        """Reads some users as unknown, or the model would not learn to rank from a history."""
        if "users" not in self._tables or not self.training or not self.config.user_dropout:
            return rows_NJD
        is_user_J = torch.arange(rows_NJD.shape[1], device=keys_N.device) == self._tables.index(
            "users"
        )
        is_dropped_N1 = self._uniform(~keys_N, 1, step) < self.config.user_dropout
        return rows_NJD.masked_fill((is_dropped_N1 & is_user_J)[..., None], 0)

    def _dropout(self, x_ND: Tensor, keys_N: Tensor, step: int) -> Tensor:
        if not self.training or not (share := self.config.dropout):
            return x_ND
        return x_ND * (self._uniform(keys_N, x_ND.shape[1], step) >= share) / (1 - share)

    def _uniform(self, keys_N: Tensor, width: int, step: int) -> Tensor:
        """Hashes keys to numbers in [0, 1), so that the layout does not change a dropout's mask."""
        bits = (keys_N * _ODD + (self._seed << 31) + step) * _ODD
        bits = (bits ^ (bits >> 32))[:, None] * (2 * torch.arange(width, device=bits.device) + _ODD)
        bits = (bits ^ (bits >> 29)) * _ODD
        return ((bits >> 40) & 0xFFFFFF) / 2**24

    def _scores(self, bags: Sequence[Bag], seconds: Iterable[Ints]) -> dict[str, Tensor] | None:
        """Gives each id the time of its bag, if tables evict by time."""
        if not self.config.evicts_by_time:
            return None
        return {
            f"f{at}": torch.from_numpy(np.repeat(times, bag.lengths_N))
            for at, (table, bag, times) in enumerate(zip(self._tables, bags, seconds, strict=False))
            if table not in (CATEGORIES, OUTCOMES)
        }

    def _output(self, logits_NL: Tensor, microbatch: Microbatch) -> Tensor:
        """Returns each example's mean loss over its labels, or in evaluation its logits."""
        logits_NL = logits_NL[: microbatch.size].float()
        if not self.training:
            return logits_NL.clone()  # Megatron refuses a view.
        labels_NL = microbatch.labels_NL[: microbatch.size].float()
        return F.binary_cross_entropy_with_logits(logits_NL, labels_NL, reduction="none").mean(1)


def mask_keys(examples: Examples) -> Ints:
    """Returns a number for each example that is the same in any microbatch."""
    keys_N = examples.micros_N
    for column_N in (examples.users_N, examples.items_N, examples.ids_NK.sum(1)):
        keys_N = keys_N * _ODD + column_N
    return keys_N


def jagged_of(*bags: Bag) -> de.Jagged:
    keys, lengths = map(np.concatenate, zip(*bags, strict=True))
    return de.Jagged(torch.from_numpy(keys), torch.from_numpy(offsets_of(lengths)))
