"""A next-basket recommender: an HSTU over baskets, with one item table for input and output.

Shapes: B histories, T baskets, U own items, N other items, D model width.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb.recipes.batches import Histories, Negatives
from megatron_dynemb.recipes.config import ModelConfig
from megatron_dynemb.recipes.hstu import HSTU, Gaps, RelativeBias


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The logits of the basket after basket t, which depend on baskets up to t alone.

    `own_logits_BTU` scores the history's own items. Any other item scores `query_BTD @ row`.
    """

    query_BTD: Tensor
    own_logits_BTU: Tensor


class RepeatHead(nn.Module):
    """Raises the logit of an item by how often, and how lately, the user has bought it.

    Shoppers mostly rebuy, and one narrow query cannot single out hundreds of items. So this head
    attends over the past baskets and counts each item with the weights of those that hold it.
    """

    # The head starts close to plain counting, with one purchase worth about 3 in the logit.
    # The small scale of the learned part keeps its random start from drowning that.
    START_LOG_WEIGHT = 2.0
    START_GAIN = 1.5
    LEARNED_GAIN_SCALE = 0.1

    def __init__(self, *, dim: int, max_length: int) -> None:
        super().__init__()
        self.query_key = nn.Linear(dim, 2 * dim)
        self.bias = RelativeBias(max_length)
        self.user_gain = nn.Linear(dim, 1)
        self.item_gain = nn.Linear(dim, dim)

    def forward(self, state_BTD: Tensor, own_BUD: Tensor, bought_BTU: Tensor, gaps: Gaps) -> Tensor:
        """What to add to each own item's logit: exactly 0 until the item has been bought."""
        q_BTD, k_BTD = self.query_key(state_BTD).chunk(2, dim=-1)
        affinity_BTT = q_BTD @ k_BTD.mT / q_BTD.shape[-1] + self.bias(gaps) + self.START_LOG_WEIGHT
        counts_BTU = affinity_BTT.masked_fill(~gaps.causal_TT, -torch.inf).exp() @ bought_BTU
        gain_BTU = torch.baddbmm(
            self.START_GAIN + self.LEARNED_GAIN_SCALE * self.user_gain(state_BTD),
            self.LEARNED_GAIN_SCALE * self.item_gain(state_BTD),
            own_BUD.mT,
        )
        return gain_BTU * torch.log1p(counts_BTU)


class NextBasketModel(nn.Module):
    """Each basket is one token, so no item can be predicted from another of the same basket."""

    def __init__(self, config: ModelConfig, *, seed: int) -> None:
        super().__init__()
        self.config = config
        items = de.Table(
            "items",
            config.dim,
            init=de.Normal(std=0.02),
            seed=seed,
            optimizer=de.Adam(lr=config.table_lr, weight_decay=config.table_weight_decay),
        )
        self.items = items
        self.lookup = de.EmbeddingCollection(
            {
                "baskets": de.EmbeddingBag(items, mode="mean"),
                "own": de.Embedding(items),
                "others": de.Embedding(items),
            }
        )
        self.dropout = nn.Dropout(config.dropout)
        self.encoder = HSTU(
            dim=config.dim, blocks=config.blocks, heads=config.heads, max_length=config.max_baskets
        )
        self.query = nn.Linear(config.dim, config.dim)
        self.repeat = RepeatHead(dim=config.dim, max_length=config.max_baskets)

    def predict(self, histories: Histories, others_N: Tensor) -> tuple[Prediction, Tensor]:
        """The prediction, and the rows of `others_N`. Collective over the table's ranks."""
        rows = self.lookup(
            {
                "baskets": de.Jagged(histories.items, histories.offsets),
                "own": histories.own_BU,
                "others": others_N,
            }
        )
        baskets_BTD = rows["baskets"].unflatten(0, histories.seconds_BT.shape)
        gaps = Gaps.between(histories.seconds_BT)
        state_BTD = self.encoder(self.dropout(baskets_BTD) * self.config.dim**0.5, gaps)
        query_BTD = self.dropout(self.query(state_BTD))
        repeat_BTU = self.repeat(state_BTD, rows["own"], histories.bought_BTU, gaps)
        own_logits_BTU = query_BTD @ rows["own"].mT + repeat_BTU
        return Prediction(query_BTD=query_BTD, own_logits_BTU=own_logits_BTU), rows["others"]

    def forward(self, histories: Histories, negatives: Negatives) -> Tensor:
        """The loss of each basket but a history's first. Collective over the table's ranks."""
        prediction, negatives_ND = self.predict(histories, negatives.items_N)
        return sampled_softmax_loss(prediction, histories, negatives, negatives_ND)


def sampled_softmax_loss(
    prediction: Prediction, histories: Histories, negatives: Negatives, negatives_ND: Tensor
) -> Tensor:
    """For each predicted basket, the mean over its items of the cross entropy among all items.

    The softmax's denominator is exact over the history's own items, which include the targets.
    The negatives estimate the rest: each is divided by its expected number of draws, which makes
    the estimate unbiased, and one that is an own item is left out so as not to count twice.
    """
    own_BTU = prediction.own_logits_BTU[:, :-1]
    padding_BU = torch.where(histories.is_own_BU, 0.0, -torch.inf)
    drawn_BN = negatives.items_N.repeat(len(own_BTU), 1)
    nearest_BN = torch.searchsorted(histories.own_BU, drawn_BN).clamp(max=own_BTU.shape[-1] - 1)
    is_own_BN = histories.own_BU.gather(1, nearest_BN) == drawn_BN
    correction_BN = torch.where(is_own_BN, -torch.inf, -negatives.log_expected_N)
    negative_BTN = prediction.query_BTD[:, :-1] @ negatives_ND.T + correction_BN[:, None]
    logits = torch.cat([own_BTU + padding_BU[:, None], negative_BTN], dim=-1)

    targets_BTU = histories.bought_BTU[:, 1:]
    sizes_BT = targets_BTU.sum(-1)
    losses_BT = logits.logsumexp(-1) - (own_BTU * targets_BTU).sum(-1) / sizes_BT.clamp(min=1)
    return losses_BT[sizes_BT > 0]
