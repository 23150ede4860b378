"""Computes logits from the encoder's states, and from them a loss or a ranking.

A history's "own" items are those that occur in it or in its targets.

Shapes: B histories, S baskets of all of them, D model width, K recommendations. In one history:
L baskets, U distinct items of its own, N negatives, E purchases.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import megatron_dynemb as de
from megatron_dynemb.recipes.hstu.batches import Histories, Negatives
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.encoder import TIME_BUCKETS, Gaps, by_run, dropout, normalize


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
        self, state_SD: Tensor, histories: Histories, own: tuple[Tensor, ...]
    ) -> Iterator[Tensor]:
        """Yields a term to add to each history's logits LU. It is 0 until an item is bought."""
        user_gain_S1 = self.START_GAIN + self.LEARNED_GAIN_SCALE * self.user_gain(state_SD).float()
        item_gain_SD = self.LEARNED_GAIN_SCALE * self.item_gain(state_SD).float()
        for weights_LL, user_gain_L1, item_gain_LD, own_UD, taken_2E in zip(
            self._attend(state_SD, histories),
            user_gain_S1.split(histories.lengths),
            item_gain_SD.split(histories.lengths),
            own,
            histories.taken.each(),
            strict=True,
        ):
            taken_LU = own_UD.new_zeros(len(weights_LL), len(own_UD))
            taken_LU[taken_2E[0], taken_2E[1]] = 1
            gain_LU = torch.addmm(user_gain_L1, item_gain_LD, own_UD.T)
            yield gain_LU * torch.log1p(weights_LL @ taken_LU)

    def _attend(self, state_SD: Tensor, histories: Histories) -> Iterator[Tensor]:
        runs = Gaps.of_runs(histories.seconds_S, histories.lengths)
        gap_bias = self.gap_bias.float() + self.START_LOG_WEIGHT / 2  # `bias` adds two entries.
        for both, gaps in zip(by_run(self.query_key(state_SD).float(), runs), runs, strict=True):
            q_RLD, k_RLD = both.chunk(2, dim=-1)
            affinity_RLL = torch.baddbmm(
                gaps.bias(gap_bias), q_RLD, k_RLD.mT, alpha=1 / q_RLD.shape[-1]
            )
            yield from affinity_RLL.masked_fill(~gaps.causal_LL, -torch.inf).exp()


class Head(nn.Module):
    """An item's logit is a query times its row. The repeat head adds to those of own items.

    Logits are float32 whatever the model's type. They never depend on a later basket.
    """

    def __init__(self, config: HSTUConfig) -> None:
        super().__init__()
        self.config = config
        # Cosines have their scale from the temperature. Plain products have to learn theirs.
        self.query = None if config.normalize else nn.Linear(config.dim, config.dim)
        self.repeat = None
        if config.repeat_head:
            self.repeat = RepeatHead(dim=config.dim, max_length=config.max_length)

    def losses(
        self, x_SD: Tensor, histories: Histories, negatives: Negatives, rows: dict[str, Tensor]
    ) -> Tensor:
        """Returns each target basket's softmax cross entropy, averaged over its items.

        The softmax's denominator is exact over the history's own items, which include the targets.
        The negatives estimate the rest.
        """
        query_SD, own_logits = self._predict(x_SD, histories, rows["own"])
        chosen = []
        for query_LD, own_LU, negatives_ND, correction_N, targets_2E in zip(
            query_SD.split(histories.lengths),
            own_logits,
            self._scaled(rows["negatives"]),
            negatives.correction_BN,
            histories.targets.each(),
            strict=True,
        ):
            logits = torch.cat([own_LU, torch.addmm(correction_N, query_LD, negatives_ND.T)], 1)
            places_E = targets_2E[0] * logits.shape[1] + targets_2E[1]
            chosen.append(logits.log_softmax(1).view(-1).index_select(0, places_E))
        sizes_S = histories.target_sizes_S
        sums_S = query_SD.new_zeros(len(sizes_S))
        return -sums_S.index_add(0, torch.repeat_interleave(sizes_S), torch.cat(chosen)) / sizes_S

    def best(
        self, x_SD: Tensor, histories: Histories, own_rows: Tensor, items: de.Table
    ) -> tuple[Tensor, Tensor]:
        """Returns each history's top keys and their logits. Collective over the table's ranks.

        Ties go to the lower key, and a list that is too short is padded with the logit `-inf`.
        """
        k, seen = self.config.top_k, histories.seen
        query_SD, own_logits = self._predict(x_SD, histories, own_rows)
        last_B = query_SD.new_tensor(histories.lengths, dtype=torch.int64).cumsum(0) - 1
        # The table cannot know the repeat head's part, so own items are ranked here.
        keys_BK, logits_BK = items.topk(
            query_SD[last_B] * self.config.temperature,
            k,
            normalize=self.config.normalize,
            exclude=histories.own if seen is None else seen,
        )
        logits_BK = logits_BK / self.config.temperature
        if seen is not None:
            return keys_BK, logits_BK
        own_keys = pad_sequence(histories.own.values.split(histories.own_sizes), batch_first=True)
        own_BU = pad_sequence([each[-1] for each in own_logits], True, -torch.inf)
        keys, order = torch.cat([keys_BK, own_keys], 1).sort()
        logits = torch.cat([logits_BK, own_BU], 1).gather(1, order)
        logits, order = logits.sort(descending=True, stable=True)
        return keys.gather(1, order[:, :k]), logits[:, :k]

    def _predict(
        self, x_SD: Tensor, histories: Histories, own_rows: Tensor
    ) -> tuple[Tensor, Iterator[Tensor]]:
        """Returns the queries, divided by the temperature, and each history's logits LU."""
        state_SD = normalize(x_SD)
        if self.query is None:
            query_SD = F.normalize(x_SD.float())
        else:
            query_SD = dropout(self.query(state_SD), self.config.dropout * self.training).float()
        query_SD = query_SD / self.config.temperature
        own = self._scaled(own_rows).split(histories.own_sizes)
        pairs = zip(query_SD.split(histories.lengths), own, strict=True)
        logits = (query_LD @ own_UD.T for query_LD, own_UD in pairs)
        if self.repeat is None:
            return query_SD, logits
        return query_SD, map(torch.add, logits, self.repeat(state_SD, histories, own))

    def _scaled(self, rows: Tensor) -> Tensor:
        return F.normalize(rows, dim=-1) if self.config.normalize else rows
