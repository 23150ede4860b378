"""The DLRM of Naumov et al. 2019, and the cross network of DCNv2 (Wang et al. 2021).

Shapes: N examples, V vectors of an example, D their width, W = V D, F numbers, P pairs.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb.recipes.dlrm.model import mlp
from megatron_dynemb.recipes.hstu.encoder import dropout
from megatron_dynemb.recipes.ranking.config import DlrmRankConfig
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.memory import Memory
from megatron_dynemb.recipes.ranking.features import Features
from megatron_dynemb.recipes.ranking.models.shared import Microbatch, RankingModel, jagged_of
from megatron_dynemb.recipes.run.settings import RecipeError, TrainConfig


@dataclass(frozen=True, kw_only=True)
class DlrmInputs:
    features: de.Jagged
    """All features' bags in one tensor, so that the host's work does not grow with them."""
    scores: dict[str, Tensor] | None
    numbers_NF: Tensor


class DotInteraction(nn.Module):
    """Returns the first vector, and the product of each pair."""

    def __init__(self, vectors: int, dim: int) -> None:
        super().__init__()
        self.dim, self.width = dim, dim + vectors * (vectors - 1) // 2
        rows_P, columns_P = torch.tril_indices(vectors, vectors, -1)
        self._pairs_P = rows_P * vectors + columns_P

    def forward(self, x_NW: Tensor) -> Tensor:
        x_NVD = x_NW.unflatten(1, (-1, self.dim))
        self._pairs_P = self._pairs_P.to(x_NW.device)
        pairs_NP = self._pairs_P.expand(len(x_NW), -1)
        return torch.cat([x_NVD[:, 0], (x_NVD @ x_NVD.mT).flatten(1).gather(1, pairs_NP)], 1)


class CrossNetwork(nn.Module):
    """Each layer adds `x0 * (U V x + b)`, with matrices of low rank."""

    def __init__(self, width: int, *, layers: int, rank: int) -> None:
        super().__init__()
        self.width = width
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(layers)
        )

    def forward(self, first_NW: Tensor) -> Tensor:
        x_NW = first_NW
        for layer in self.layers:
            x_NW = torch.addcmul(x_NW, first_NW, layer(x_NW))
        return x_NW


class DlrmRanker(RankingModel):
    def __init__(self, config: DlrmRankConfig, memory: Memory, *, training: TrainConfig) -> None:
        features = Features(memory, history=config.max_length)
        if not features.tables:
            raise RecipeError("a DLRM needs a column of ids: name one with --id-columns")
        super().__init__(config, features.tables, training=training)
        self.remember(memory)
        vectors, width = len(features.tables) + 1, config.mlp_width
        self.bottom = mlp([max(features.width, 1), width, config.dim])
        self.interaction = (
            CrossNetwork(vectors * config.dim, layers=config.cross_layers, rank=config.cross_rank)
            if config.cross_layers
            else DotInteraction(vectors, config.dim)
        )
        self.top = mlp([self.interaction.width, width, width, len(memory.schema.labels)])

    def remember(self, memory: Memory) -> None:
        self._features = Features(memory, history=self.config.max_length)

    def collate(self, examples: Examples) -> DlrmInputs:
        inputs = self._features.of(examples)
        numbers_NF = torch.from_numpy(inputs.numbers_NF)
        return DlrmInputs(
            features=jagged_of(*inputs.bags),
            scores=self._scores(inputs.bags, itertools.repeat(examples.seconds_N)),
            numbers_NF=numbers_NF if self._features.width else torch.zeros(len(examples), 1),
        )

    def forward(
        self,
        microbatch: Microbatch,
        received: None = None,
        prefetched: de.PrefetchHandle | None = None,
    ) -> Tensor:
        rows = self._look_up(microbatch.inputs, prefetched, concatenate=True)
        rows = self._without_some_users(rows.unflatten(1, (-1, self.config.dim))).flatten(1)
        dense_ND = self.bottom(microbatch.inputs.numbers_NF.to(rows.dtype))
        x_NW = torch.cat([dense_ND, dropout(rows, self.config.dropout * self.training)], 1)
        return self._output(self.top(self.interaction(x_NW)), microbatch)
