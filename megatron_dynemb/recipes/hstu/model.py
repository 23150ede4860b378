"""An HSTU over baskets, or one pipeline stage of it, with one item table for input and output.

Shapes: T tokens of all histories, D model width.
"""

from typing import Any

import torch
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.encoder import Gaps, HSTUBlock, NoTensorParallel, dropout
from megatron_dynemb.recipes.hstu.head import Head
from megatron_dynemb.recipes.hstu.microbatch import Histories, Microbatch, Ranking, Targets
from megatron_dynemb.recipes.hstu.tokens import Tokens
from megatron_dynemb.recipes.run.recipe import Place
from megatron_dynemb.recipes.run.settings import TrainConfig


class Retriever(nn.Module):
    """A basket's items are one token, so no item can be predicted from another of its basket.

    Every stage initializes all weights and keeps its own, so the model is the same in any layout.
    """

    def __init__(
        self,
        config: HSTUConfig,
        training: TrainConfig,
        tokens: Tokens,
        place: Place = Place(),  # noqa: B008 - frozen
        split: NoTensorParallel = NoTensorParallel(),  # noqa: B008 - stateless
    ) -> None:
        super().__init__()
        self.config, self.place = config, place
        max_tokens = tokens.length_of(config.max_length)
        positions = nn.Parameter(torch.randn(max_tokens, config.dim) / config.dim**0.5)
        self.blocks = nn.ModuleDict()
        for index in range(config.blocks):
            block = HSTUBlock(
                dim=config.dim,
                heads=config.heads,
                max_tokens=max_tokens,
                dropout=config.block_dropout,
                split=split,
            )
            if index * place.stages // config.blocks == place.stage:
                self.blocks[str(index)] = block

        def table(name: str) -> de.Table:
            rule = de.Adam(
                lr=config.table_lr,
                betas=(0.9, training.adam_beta2),
                weight_decay=config.table_weight_decay,
            )
            options = config.table_options(of_ids=name in ("items", "users"))
            return de.Table(name, config.dim, seed=training.seed, optimizer=rule, **options)

        items = table("items")
        head = Head(config, items)
        modules: dict[str, de.Embedding | de.EmbeddingBag] = {}
        if place.is_first_stage:
            self.positions = positions
            modules["items"] = de.EmbeddingBag(items, mode="mean")
            if tokens.user:
                modules["users"] = de.Embedding(table("users"))
            if tokens.actions:
                modules["actions"] = de.EmbeddingBag(table("actions"), mode="mean")
            if tokens.categories:
                modules["categories"] = de.EmbeddingBag(table("categories"), mode="mean")
        if place.is_last_stage:
            self.head = head
            modules["own"] = de.Embedding(items, output_dtype=torch.float32)
            modules["negatives"] = de.Embedding(items, output_dtype=torch.float32)
        self.lookup = de.EmbeddingCollection(modules) if modules else None

    def forward(
        self,
        microbatch: Microbatch,
        received: Tensor | None = None,
        prefetched: de.PrefetchHandle | None = None,
    ) -> Any:
        """The last stage returns the losses, or for a `Ranking` the best keys and their scores.

        Collective over the ranks of the stage.
        """
        histories, task, negatives = microbatch.histories, microbatch.task, microbatch.negatives
        if self.lookup is None:
            rows = {}
        elif prefetched is None:
            rows = self.lookup(**self._inputs(microbatch))
        else:
            rows = self.lookup(prefetched)
        x_TD = self._embed(histories, rows) if received is None else received[:, 0]
        x_TD = self._encode(x_TD, histories)
        if not self.place.is_last_stage:
            return x_TD[:, None].clone()  # Megatron needs a 3-D tensor that is not a view.
        x_SD = x_TD.index_select(0, histories.order.outputs_S)
        if isinstance(task, Ranking):
            return self.head.best(x_SD, histories, task, rows["own"])
        assert negatives is not None
        return self.head.losses(x_SD, histories, task, negatives, rows)

    def queries(self, histories: Histories, last_B: Tensor) -> Tensor:
        """Returns the scaled query after each history. The model must be whole."""
        assert self.lookup is not None
        x_TD = self._encode(self._embed(histories, self.lookup(histories.features)), histories)
        return self.head.softmax.scale_queries(
            self.head.queries(x_TD[histories.order.outputs_S[last_B]])
        )

    def prefetch(self, microbatch: Microbatch, *, next_step: bool) -> de.PrefetchHandle:
        assert self.lookup is not None
        return self.lookup.prefetch(**self._inputs(microbatch), next_step=next_step)

    def _inputs(self, microbatch: Microbatch) -> dict[str, Any]:
        """Returns the arguments that look up all of the stage's features in one call."""
        histories, negatives = microbatch.histories, microbatch.negatives
        features = {**histories.features, "own": histories.own.values}
        if negatives is not None:
            features["negatives"] = negatives.keys
        features = {name: ids for name, ids in features.items() if name in (self.lookup or ())}
        # Every input item is also in "own", so LFU counts it once for each history that has it.
        count = {name: name not in _UNCOUNTED for name in features}
        scores = microbatch.task.scores if isinstance(microbatch.task, Targets) else None
        scores = scores and {name: each for name, each in scores.items() if name in features}
        return {"features": features, "count": count, "scores": scores or None}

    def _encode(self, x_TD: Tensor, histories: Histories) -> Tensor:
        padding = histories.order.padding
        buckets = [*map(Gaps.between, padding.pad(histories.order.seconds_T))]
        for block in self.blocks.values():
            x_TD = block(x_TD, padding, buckets)
        return x_TD

    def _embed(self, histories: Histories, rows: dict[str, Tensor]) -> Tensor:
        baskets_SD = rows["items"] + rows["categories"] if "categories" in rows else rows["items"]
        sources = [baskets_SD, *(rows[name] for name in ("actions", "users") if name in rows)]
        x_TD = torch.cat(sources).index_select(0, histories.order.sources_T) * self.config.dim**0.5
        x_TD = x_TD + self.positions.index_select(0, histories.order.positions_T)
        return dropout(x_TD, self.config.dropout * self.training)


_UNCOUNTED = ("items", "negatives")
