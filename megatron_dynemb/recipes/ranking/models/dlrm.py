"""The DLRM of Naumov et al. 2019, and the cross network of DCNv2 (Wang et al. 2021).

Shapes: N examples, V vectors of an example, D their width, W = V D, F numbers, P pairs.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb.recipes.dlrm.model import mlp
from megatron_dynemb.recipes.ranking.config import DlrmRankConfig
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.memory import Memory
from megatron_dynemb.recipes.ranking.features import Features
from megatron_dynemb.recipes.ranking.models.shared import (
    Microbatch,
    RankingModel,
    jagged_of,
    mask_keys,
)
from megatron_dynemb.recipes.run.settings import RecipeError, TrainConfig, flag_of

_FLOATS_IN_CACHE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class DlrmInputs:
    features: de.Jagged
    """All features' bags in one tensor, so that the host's work does not grow with them."""
    scores: dict[str, Tensor] | None
    numbers_NF: Tensor
    mask_keys_N: Tensor


class _PairProducts(torch.autograd.Function):
    """Its backward is one product with a symmetric matrix, where autograd would take two."""

    @staticmethod
    def forward(context: Any, x_NVD: Tensor, pairs_P: Tensor, places_VV: Tensor) -> Tensor:
        context.save_for_backward(x_NVD, places_VV)
        return (x_NVD @ x_NVD.mT).flatten(1).index_select(1, pairs_P)

    @staticmethod
    def backward(context: Any, grad_NP: Tensor) -> tuple[Tensor, None, None]:
        x_NVD, places_VV = context.saved_tensors
        grad_NVV = grad_NP.index_select(1, places_VV.flatten()).unflatten(1, places_VV.shape)
        grad_NVV.diagonal(dim1=1, dim2=2).zero_()
        return grad_NVV @ x_NVD, None, None


class DotInteraction(nn.Module):
    """Returns the first vector, and the product of each pair."""

    def __init__(self, vectors: int, dim: int) -> None:
        super().__init__()
        self.dim, self.width = dim, dim + vectors * (vectors - 1) // 2
        rows_P, columns_P = torch.tril_indices(vectors, vectors, -1)
        places_VV = torch.zeros(vectors, vectors, dtype=torch.int64)
        places_VV[rows_P, columns_P] = places_VV[columns_P, rows_P] = torch.arange(len(rows_P))
        self._indices = [rows_P * vectors + columns_P, places_VV]  # No checkpoint needs them.

    def forward(self, x_NW: Tensor) -> Tensor:
        x_NVD = x_NW.unflatten(1, (-1, self.dim))
        self._indices = [each.to(x_NW.device) for each in self._indices]
        return torch.cat([x_NVD[:, 0], _PairProducts.apply(x_NVD, *self._indices)], 1)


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
        for name in ("max_length", "user_dropout") if memory.histories is None else ():
            if getattr(config, name) not in (0, getattr(DlrmRankConfig, name)):
                raise RecipeError(f"{flag_of(name)} needs a column of users")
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
            mask_keys_N=torch.from_numpy(mask_keys(examples)),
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
        rows, keys_N = (
            self._look_up(microbatch, prefetched, concatenate=True),
            microbatch.inputs.mask_keys_N,
        )
        rows = self._without_some_users(
            rows.unflatten(1, (-1, self.config.dim)), keys_N, microbatch.step
        )
        dense_ND = self.bottom(microbatch.inputs.numbers_NF.to(rows.dtype))
        x_NW = torch.cat([dense_ND, self._dropout(rows.flatten(1), keys_N, microbatch.step)], 1)
        # A CPU is faster on as many examples at a time as keep their products in its cache.
        parts = (
            x_NW.split(_FLOATS_IN_CACHE // self.interaction.width + 1) if x_NW.is_cpu else [x_NW]
        )
        logits_NL = torch.cat([self.top(self.interaction(each)) for each in parts])
        return self._output(logits_NL, microbatch)
