"""The DLRM of Naumov et al. 2019 (arXiv 1906.00091), with dot-product feature interaction."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb.config import Sharding
from megatron_dynemb.recipes.dlrm.config import DlrmConfig
from megatron_dynemb.recipes.dlrm.features import Batch, num_dense_features

# Tables this small would fit anywhere. Each is sharded as a large one of its kind would be.
SHARDINGS: dict[str, Sharding] = {
    "product": de.RowWise(),
    "household": de.ColumnWise(),
    "store": de.TableWise(),
    "manufacturer_id": de.TableRowWise(),
    "product_type": de.TableWise(),
    "product_category": de.Replicated(),
    "department": de.Replicated(),
    "brand": de.Replicated(),
}
_BAGS = ("basket", "previous basket")


class Dlrm(nn.Module):
    """Predicts a logit for each purchase. Calls are collective over the tables' ranks."""

    def __init__(self, config: DlrmConfig, *, seed: int = 0) -> None:
        super().__init__()

        def table(name: str, sharding: Sharding) -> de.Table:
            rule = de.Adam(lr=config.table_lr)
            return de.Table(
                name, config.dim, seed=seed, optimizer=rule, sharding=sharding, missing="zeros"
            )

        modules: dict[str, de.Embedding | de.EmbeddingBag] = {
            name: de.Embedding(table(name, sharding)) for name, sharding in SHARDINGS.items()
        }
        bought_with = table("bought_with", de.RowWise())
        modules |= {name: de.EmbeddingBag(bought_with, mode="mean") for name in _BAGS}
        self.sparse = de.EmbeddingCollection(modules)

        vectors, width = len(modules) + 1, config.mlp_width
        self._pairs = [i * vectors + j for i in range(vectors) for j in range(i)]
        self.bottom = mlp([num_dense_features(config.recent_sales), width, config.dim])
        self.top = mlp([config.dim + len(self._pairs), width, width, 1])

    def prefetch(
        self, example: tuple[Batch, Tensor | None], *, next_step: bool
    ) -> de.PrefetchHandle:
        batch, _ = example
        return self.sparse.prefetch(batch.of_baskets | batch.of_purchases, next_step=next_step)

    def forward(
        self,
        example: tuple[Batch, Tensor | None],
        received: None = None,
        prefetched: de.PrefetchHandle | None = None,
    ) -> Tensor:
        """Returns each purchase's loss, or its logit if the labels are None."""
        batch, labels_N = example
        rows = self.sparse(prefetched or batch.of_baskets | batch.of_purchases)
        baskets_BVD = torch.stack([rows[name] for name in batch.of_baskets], dim=1)
        dense_ND = self.bottom(batch.dense_NF.to(baskets_BVD.dtype))
        own_NVD = torch.stack([dense_ND, *(rows[name] for name in batch.of_purchases)], dim=1)
        vectors_NVD = torch.cat([own_NVD, baskets_BVD.index_select(0, batch.baskets_N)], dim=1)
        dots_NP = (vectors_NVD @ vectors_NVD.mT).flatten(1)[:, self._pairs]
        logits_N = self.top(torch.cat([dense_ND, dots_NP], dim=1))[:, 0].float()
        if labels_N is None:
            return logits_N
        return F.binary_cross_entropy_with_logits(logits_N, labels_N.float(), reduction="none")


def mlp(widths: Sequence[int]) -> nn.Sequential:
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    hidden = [each for layer in layers[:-1] for each in (layer, nn.ReLU())]
    return nn.Sequential(*hidden, layers[-1])
