"""Generative ranking with an HSTU, as in Zhai et al. 2024.

A sequence has the events of a history, each an item with its outcome, and then candidates. A
candidate attends to itself and to the events from before its second. Nothing attends to it, so one
pass scores many candidates, and no label can reach its own prediction.

Shapes: N candidates, E events, B sequences, T their tokens, D the width.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb.recipes.arrays import Ints, offsets_of, owners_of, ranges
from megatron_dynemb.recipes.dlrm.model import mlp
from megatron_dynemb.recipes.hstu.buckets import Padding, buckets_of
from megatron_dynemb.recipes.hstu.encoder import (
    Gaps,
    HSTUBlock,
    NoTensorParallel,
    normalize,
)
from megatron_dynemb.recipes.ranking.config import HstuRankConfig
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.memory import Memory
from megatron_dynemb.recipes.ranking.features import CATEGORIES, ITEMS, Bag, Features
from megatron_dynemb.recipes.ranking.models.shared import (
    OUTCOMES,
    Microbatch,
    RankingModel,
    jagged_of,
    mask_keys,
)
from megatron_dynemb.recipes.run.recipe import Place
from megatron_dynemb.recipes.run.settings import RecipeError, TrainConfig

_CANDIDATES_IN_A_SEQUENCE = 128


@dataclass(frozen=True, kw_only=True)
class Sequences:
    features: dict[str, de.Jagged]
    scores: dict[str, Tensor] | None
    numbers_NF: Tensor
    mask_keys: Tensor
    """Those of the candidates, and then those of the events."""
    padding: Padding
    sources_T: Tensor
    """Each token's row among the candidates, which the events follow."""
    positions_T: Tensor
    """How many events of its sequence a token sees."""
    seconds_T: Tensor
    candidates_N: Tensor


class HstuRanker(RankingModel):
    """Every stage initializes all weights and keeps its own, so the model is the same anywhere."""

    def __init__(
        self,
        config: HstuRankConfig,
        memory: Memory,
        *,
        training: TrainConfig,
        place: Place = Place(),  # noqa: B008 - frozen
        split: NoTensorParallel = NoTensorParallel(),  # noqa: B008 - stateless
    ) -> None:
        if not {"user", "item"} <= memory.schema.roles.keys():
            raise RecipeError("an HSTU needs a column of users and one of items, unlike a DLRM")
        features, dim = Features(memory, history=0), config.dim
        of_events = [ITEMS, OUTCOMES, *[CATEGORIES] * (memory.catalog is not None)]
        super().__init__(
            config, (features.tables + of_events) * place.is_first_stage, training=training
        )
        self.place, self._of_candidates = place, len(features.tables)
        # How often a history is looked up depends on the microbatches, so that is no use.
        self._count = {f"f{len(features.tables)}": False}
        self.remember(memory)
        context = nn.Linear(features.width + 1, dim, bias=False)
        self.blocks = nn.ModuleDict()
        for index in range(config.blocks):
            block = HSTUBlock(
                dim=dim, heads=config.heads, max_tokens=config.max_length, dropout=0, split=split
            )
            if index * place.stages // config.blocks == place.stage:
                self.blocks[str(index)] = block
        head = mlp([dim, dim, len(memory.schema.labels)])
        if place.is_first_stage:
            self.context = context
        if place.is_last_stage:
            self.head = head

    def remember(self, memory: Memory) -> None:
        self._memory, self._features = memory, Features(memory, history=0)

    def collate(self, examples: Examples) -> Sequences:
        histories, count = self._memory.histories, len(examples)
        assert histories is not None and histories.actions is not None
        starts_N, seen_N = self._windows(examples)
        sequences_N = _sequences(np.where(seen_N > 0, starts_N, -1))
        starts_B, lengths_B = np.zeros((2, sequences_N.max() + 1), np.int64)
        starts_B[sequences_N] = starts_N
        np.maximum.at(lengths_B, sequences_N, seen_N)
        events_E = ranges(starts_B, lengths_B)
        # A stable sort puts each sequence's events before its candidates.
        owners = np.r_[owners_of(lengths_B), sequences_N]
        order_T = owners.argsort(kind="stable")
        sources_T = np.where(order_T < len(events_E), order_T + count, order_T - len(events_E))
        positions = np.r_[seen_N, events_E - np.repeat(starts_B, lengths_B)]
        seconds_E, tokens_B = histories.seconds[events_E], np.bincount(owners)

        inputs, items_E, ones_E = (
            self._features.of(examples),
            histories.items[events_E],
            np.ones_like(events_E),
        )
        bags = [*inputs.bags, Bag(items_E, ones_E), Bag(histories.actions[events_E], ones_E)]
        if self._memory.catalog is not None:
            bags.append(Bag(*self._memory.categories_of(items_E)))
        numbers_NF = np.c_[inputs.numbers_NF, np.ones(count, np.float32)]  # which marks a candidate
        return Sequences(
            features={f"f{at}": jagged_of(bag) for at, bag in enumerate(bags)},
            scores=self._scores(bags, [examples.seconds_N] * self._of_candidates),
            numbers_NF=torch.from_numpy(numbers_NF),
            mask_keys=torch.from_numpy(np.r_[mask_keys(examples), events_E]),
            padding=Padding.of(tokens_B, buckets_of(tokens_B)),
            sources_T=torch.from_numpy(sources_T),
            positions_T=torch.from_numpy(positions[sources_T]),
            seconds_T=torch.from_numpy(np.r_[examples.seconds_N, seconds_E][sources_T]),
            candidates_N=torch.from_numpy(sources_T.argsort()[:count]),
        )

    def forward(
        self,
        microbatch: Microbatch,
        received: Tensor | None = None,
        prefetched: de.PrefetchHandle | None = None,
    ) -> Tensor:
        inputs: Sequences = microbatch.inputs
        x_TD = self._embed(microbatch, prefetched) if received is None else received[:, 0]
        per_token = inputs.seconds_T, inputs.positions_T, inputs.sources_T < len(inputs.numbers_NF)
        buckets = [*map(Gaps.with_candidates, *map(inputs.padding.pad, per_token))]
        for block in self.blocks.values():
            x_TD = block(x_TD, inputs.padding, buckets)
        if not self.place.is_last_stage:
            return x_TD[:, None].clone()  # Megatron needs a 3-D tensor that is not a view.
        x_ND = normalize(x_TD.index_select(0, inputs.candidates_N))
        return self._output(self.head(x_ND), microbatch)

    def _windows(self, examples: Examples) -> tuple[Ints, Ints]:
        """Returns the first event that each candidate sees, and how many.

        The start moves on by half of `max_length` at a time. So neighbours in a history share a
        sequence, and yet a prediction does not depend on what else is in its batch.
        """
        firsts_N, counts_N = self._memory.earlier(examples.users_N, examples.seconds_N)
        stride = self.config.max_length // 2
        skipped_N = (counts_N // stride - 1).clip(min=0) * stride
        return firsts_N + skipped_N, counts_N - skipped_N

    def _embed(self, microbatch: Microbatch, prefetched: de.PrefetchHandle | None) -> Tensor:
        inputs, step, scale = microbatch.inputs, microbatch.step, self.config.dim**0.5
        rows = [*self._look_up(microbatch, prefetched).values()]
        rows_NJD = torch.stack(rows[: self._of_candidates], 1)
        rows_NJD = self._without_some_users(rows_NJD, inputs.mask_keys[: len(rows_NJD)], step)
        candidates_ND = scale * rows_NJD.sum(1) + self.context(inputs.numbers_NF.to(rows_NJD.dtype))
        x = torch.cat([candidates_ND, scale * torch.stack(rows[self._of_candidates :]).sum(0)])
        return self._dropout(x, inputs.mask_keys, step).index_select(0, inputs.sources_T)


def _sequences(starts_N: Ints) -> Ints:
    """Numbers the candidates' sequences. Up to a limit, those of one first event share one."""
    _, groups_N, sizes = np.unique(starts_N, return_inverse=True, return_counts=True)
    places_N = groups_N.argsort(kind="stable").argsort() - offsets_of(sizes)[groups_N]
    firsts = offsets_of(-(-sizes // _CANDIDATES_IN_A_SEQUENCE))
    return firsts[groups_N] + places_N // _CANDIDATES_IN_A_SEQUENCE
