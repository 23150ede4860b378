"""Computes logits from the encoder's states, and from them a loss or a ranking.

Shapes: B histories, S baskets of all of them, D model width, N negatives, K recommendations, W
weights of the prior. In a bucket: R histories, L baskets, Q of them that predict, U own items.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb.layers.log_sum_exp import MASKED, log_sum_exp
from megatron_dynemb.layers.negatives import Negatives
from megatron_dynemb.layers.softmax_head import SoftmaxHead
from megatron_dynemb.recipes.hstu.buckets import Padding
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.encoder import TIME_BUCKETS, Gaps, dropout, normalize
from megatron_dynemb.recipes.hstu.microbatch import Histories, Ranking, Targets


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
        self.gap_bias = nn.Parameter(torch.zeros(TIME_BUCKETS + max_length))
        self.user_gain = nn.Linear(dim, 1)
        self.item_gain = nn.Linear(dim, dim)

    def forward(
        self, state_SD: Tensor, histories: Histories, own: list[Tensor], last_B: Tensor | None
    ) -> Iterator[Tensor]:
        """Yields a term to add to each bucket's logits RQU. It is 0 until an item is bought.

        With `last_B` only those baskets predict, and otherwise all.
        """
        by_query, query_state = _queries(histories, state_SD, last_B)
        user_gain = self.START_GAIN + self.LEARNED_GAIN_SCALE * self.user_gain(query_state).float()
        item_gain = self.LEARNED_GAIN_SCALE * self.item_gain(query_state).float()
        for weights_RQL, user_gain_RQ1, item_gain_RQD, own_RUD, taken in zip(
            self._attend(state_SD, histories, last_B),
            by_query.pad(user_gain),
            by_query.pad(item_gain),
            own,
            histories.taken,
            strict=True,
        ):
            taken_RLU = own_RUD.new_zeros(len(own_RUD), weights_RQL.shape[2], own_RUD.shape[1])
            taken_RLU.view(-1).index_fill_(0, taken, 1)
            gain_RQU = torch.baddbmm(user_gain_RQ1, item_gain_RQD, own_RUD.mT)
            yield gain_RQU * torch.log1p(weights_RQL @ taken_RLU)

    def _attend(
        self, state_SD: Tensor, histories: Histories, last_B: Tensor | None
    ) -> list[Tensor]:
        padding, weights = histories.by_basket, []
        gap_bias = self.gap_bias.float() + self.START_LOG_WEIGHT / 2  # `bias` adds two entries.
        both = padding.pad(self.query_key(state_SD).float())
        for both_RL2D, seconds_RL in zip(both, padding.pad(histories.seconds_S), strict=True):
            q_RLD, k_RLD = both_RL2D.chunk(2, dim=-1)
            bias_RLL = Gaps.between(seconds_RL).bias(gap_bias)
            weights.append(
                torch.baddbmm(bias_RLL, q_RLD, k_RLD.mT, alpha=1 / q_RLD.shape[-1]).exp()
            )
        if last_B is None:
            return weights
        steps_B = last_B.diff(prepend=last_B.new_full((1,), -1)) - 1
        return [
            weights_RLL.take_along_dim(steps_R1[..., None], 1)
            for weights_RLL, steps_R1 in zip(
                weights, histories.by_history.pad(steps_B), strict=True
            )
        ]


class Head(nn.Module):
    """Makes the queries of a `SoftmaxHead`. The repeat head adds to the logits of own items.

    Logits are float32 whatever the model's type. They never depend on a later basket.
    """

    def __init__(self, config: HSTUConfig, items: de.Table) -> None:
        super().__init__()
        self.config = config
        by: Any = config.negatives_by
        self.softmax = SoftmaxHead(
            items,
            negatives=config.negatives,
            by=by,
            normalize=config.normalize,
            temperature=config.temperature,
        )
        # Cosines have their scale from the temperature. Plain products have to learn theirs.
        self.query = None if config.normalize else nn.Linear(config.dim, config.dim)
        self.repeat = None
        if config.repeat_head:
            self.repeat = RepeatHead(dim=config.dim, max_length=config.max_length)

    def queries(self, x: Tensor) -> Tensor:
        if self.query is None:
            return x.float()
        return dropout(self.query(normalize(x)), self.config.dropout * self.training).float()

    def losses(
        self,
        x_SD: Tensor,
        histories: Histories,
        targets: Targets,
        negatives: Negatives,
        rows: dict[str, Tensor],
    ) -> Tensor:
        """Returns each basket's softmax cross entropy, averaged over its targets.

        The softmax's denominator is exact over the history's own items, which include the targets.
        The negatives estimate the rest.
        """
        _, scaled_SD, own_logits = self._predict(x_SD, histories, rows["own"], None)
        chosen, own_parts = [], []
        until = histories.by_own_item.pad(targets.until_U)
        is_real = histories.by_own_item.is_real()
        for own_RLU, places, until_RU, is_real_RU in zip(
            own_logits, targets.places, until, is_real, strict=True
        ):
            chosen.append(own_RLU.flatten().index_select(0, places))
            steps_L1 = torch.arange(own_RLU.shape[1], device=own_RLU.device)[:, None]
            is_out_RLU = (until_RU * is_real_RU)[:, None] <= steps_L1
            own_parts.append(log_sum_exp(own_RLU.masked_fill(is_out_RLU, MASKED)))
        rest_S = self._negatives_part(scaled_SD, histories, negatives, rows["negatives"])
        totals_S = torch.logaddexp(histories.by_basket.unpad(own_parts), rest_S)
        losses_S = totals_S.index_add(0, targets.baskets_E, -targets.weights_E * torch.cat(chosen))
        return losses_S if targets.learning is None else losses_S.index_select(0, targets.learning)

    def best(
        self, x_SD: Tensor, histories: Histories, ranking: Ranking, own_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the top keys and their scores, as BWK. Collective over the table's ranks.

        Ties go to the lower key, and a list that is too short is padded with the score `-inf`.
        """
        k, weights = ranking.k, ranking.bonus_BWM.shape[1]
        query_BD, _, own_logits = self._predict(x_SD, histories, own_rows, ranking.last_B)
        # The table knows neither the repeat head nor the prior, so own items are ranked here.
        keys_BK, logits_BK = (ranking.search or self.softmax.topk)(
            query_BD, k, exclude=ranking.excluded
        )
        own_U = histories.by_own_item.unpad([each[:, 0] for each in own_logits])
        own_BWM = own_U[ranking.own_BM][:, None] + ranking.bonus_BWM
        keys, by_key = torch.cat([keys_BK, histories.own.values[ranking.own_BM]], 1).sort()
        scores = torch.cat([logits_BK[:, None].expand(-1, weights, -1), own_BWM], 2)
        scores, order = scores.take_along_dim(by_key[:, None], 2).sort(descending=True, stable=True)
        return keys[:, None].take_along_dim(order[..., :k], 2), scores[..., :k].clone()

    def _negatives_part(
        self, scaled_SD: Tensor, histories: Histories, negatives: Negatives, rows: Tensor
    ) -> Tensor:
        """Returns the logarithm of the negatives' share of each basket's denominator."""
        rows, log_weights_BN = self.softmax.scale_rows(rows), negatives.log_weights
        if negatives.keys.dim() == 1:  # all histories share them
            log_weights_SN = log_weights_BN.index_select(0, histories.histories_S)
            return self.softmax.log_partition(scaled_SD, rows, log_weights_SN)
        buckets = zip(
            histories.by_basket.pad(scaled_SD),
            (each[:, 0] for each in histories.by_history.pad(rows)),
            histories.by_history.pad(log_weights_BN),
            strict=True,
        )
        return histories.by_basket.unpad([self.softmax.log_partition(*each) for each in buckets])

    def _predict(
        self, x_SD: Tensor, histories: Histories, own_rows: Tensor, last_B: Tensor | None
    ) -> tuple[Tensor, Tensor, Iterator[Tensor]]:
        """Returns the queries, the scaled queries, and each bucket's own logits RQU."""
        by_query, x = _queries(histories, x_SD, last_B)
        query = self.queries(x)
        scaled = self.softmax.scale_queries(query)
        own = histories.by_own_item.pad(self.softmax.scale_rows(own_rows))
        pairs = zip(by_query.pad(scaled), own, strict=True)
        logits = (query_RQD @ own_RUD.mT for query_RQD, own_RUD in pairs)
        if self.repeat is None:
            return query, scaled, logits
        repeats = self.repeat(normalize(x_SD), histories, own, last_B)
        return query, scaled, map(torch.add, logits, repeats)


def _queries(histories: Histories, x_SD: Tensor, last_B: Tensor | None) -> tuple[Padding, Tensor]:
    """Returns the states that predict, and how they pad: all, or each history's last."""
    if last_B is None:
        return histories.by_basket, x_SD
    return histories.by_history, x_SD.index_select(0, last_B)
