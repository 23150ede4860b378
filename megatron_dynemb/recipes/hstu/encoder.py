"""The HSTU block of Zhai et al. 2024, "Actions Speak Louder than Words" (arXiv 2402.17152).

Sequences are packed, and padded for attention alone. Shapes: T tokens of all sequences, R sequences
of a bucket of length L, D model width, H heads on this rank, K width of a head, W = H K.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_dynemb.layers.log_sum_exp import MASKED
from megatron_dynemb.recipes.hstu.buckets import Padding

# Two buckets for each doubling of the gap in minutes; the last starts at about six years.
TIME_BUCKETS = 44
EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class Gaps:
    """How far position t (rows) lies after position s (columns), in the sequences of a bucket.

    The first and the last field have R too, where the sequences differ in them.
    """

    positions_LL: Tensor
    time_buckets_RLL: Tensor
    is_hidden_LL: Tensor

    @classmethod
    def between(cls, seconds_RL: Tensor) -> "Gaps":
        """Measures from each position's own time, as that of the next event is not known yet."""
        steps_L = torch.arange(seconds_RL.shape[1], device=seconds_RL.device)
        positions_LL = steps_L[:, None] - steps_L
        minutes_RLL = (seconds_RL[:, :, None] - seconds_RL[:, None, :]).clamp_(min=0) / 60
        buckets_RLL = minutes_RLL.add_(1).log2_().mul_(2).long().clamp_(max=TIME_BUCKETS - 1)
        return cls(
            positions_LL=positions_LL.clamp(min=0),
            time_buckets_RLL=buckets_RLL,
            is_hidden_LL=positions_LL < 0,
        )

    @classmethod
    def with_candidates(
        cls, seconds_RL: Tensor, seen_RL: Tensor, is_candidate_RL: Tensor
    ) -> "Gaps":
        """A token sees itself, and the first `seen_RL` tokens that are no candidates."""
        positions_RLL = seen_RL[:, :, None] - seen_RL[:, None, :]
        is_other_LL = ~torch.eye(seen_RL.shape[1], dtype=torch.bool, device=seen_RL.device)
        return cls(
            positions_LL=positions_RLL.clamp(min=0),
            time_buckets_RLL=cls.between(seconds_RL).time_buckets_RLL,
            is_hidden_LL=((positions_RLL <= 0) | is_candidate_RL[:, None]) & is_other_LL,
        )

    def bias(self, weights: Tensor) -> Tensor:
        """Returns the causal bias RLL. `weights` has the time buckets, then position gaps."""
        by_position_LL = _take(weights, self.positions_LL + TIME_BUCKETS)
        by_position_LL = by_position_LL.masked_fill(self.is_hidden_LL, MASKED)  # its SiLU is 0
        return _take(weights, self.time_buckets_RLL) + by_position_LL


class NoTensorParallel:
    """The operations that span a block's heads. `TensorParallel` overrides them to split heads."""

    def column_parallel(self, layer: nn.Linear) -> nn.Module:
        return layer

    def row_parallel(self, layer: nn.Linear) -> nn.Module:
        return layer

    def replicated(self, weights: Tensor) -> Tensor:
        return weights

    def normalize(self, x_TW: Tensor) -> Tensor:
        return normalize(x_TW)

    def dropout(self, x_TW: Tensor, share: float) -> Tensor:
        return dropout(x_TW, share)


class HSTUBlock(nn.Module):
    """Pointwise attention and a gate, in place of softmax attention and a feed-forward layer."""

    def __init__(
        self, *, dim: int, heads: int, max_tokens: int, dropout: float, split: NoTensorParallel
    ) -> None:
        super().__init__()
        self.head_dim, self.max_tokens = dim // heads, max_tokens
        self.dropout, self.split = dropout, split
        # Its outputs are ordered by head, so that a tensor-parallel shard is contiguous.
        self.uvqk = split.column_parallel(nn.Linear(dim, 4 * dim, bias=False))
        self.gap_bias = nn.Parameter(torch.zeros(TIME_BUCKETS + max_tokens))
        self.out = split.row_parallel(nn.Linear(dim, dim))

    def forward(self, x_TD: Tensor, padding: Padding, buckets: Sequence[Gaps]) -> Tensor:
        uvqk_TH4K = F.silu(self.uvqk(normalize(x_TD))).unflatten(1, (-1, 4, self.head_dim))
        u_TH1K, vqk_TH3K = uvqk_TH4K.split([1, 3], dim=2)
        # In float32, since its gradient is a sum over all pairs of positions.
        gap_bias = self.split.replicated(self.gap_bias.float())
        attended = []
        for vqk_RLH3K, gaps in zip(padding.pad(vqk_TH3K), buckets, strict=True):
            v_RHLK, q_RHLK, k_RHLK = vqk_RLH3K.permute(3, 0, 2, 1, 4)
            bias_R1LL = gaps.bias(gap_bias)[:, None].to(x_TD.dtype)
            weights_RHLL = F.silu((q_RHLK @ k_RHLK.mT).add_(bias_R1LL))
            attended.append((weights_RHLL @ v_RHLK).transpose(1, 2))
        # No softmax, so the sum keeps how much evidence there is. The divisor is a constant:
        # the sequence's own length would let a position know how many follow it.
        attended_TW = padding.unpad(attended).flatten(1) / self.max_tokens
        gated_TW = self.split.normalize(attended_TW) * u_TH1K.flatten(1)
        return x_TD + self.out(self.split.dropout(gated_TW, self.dropout if self.training else 0))


def normalize(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPSILON)


def dropout(x: Tensor, share: float) -> Tensor:
    return x * dropout_mask(x, x.shape[-1], share) if share else x


def dropout_mask(like_TD: Tensor, width: int, share: float) -> Tensor:
    # On a CPU, uniform numbers come several times as fast as those of `F.dropout`.
    kept = torch.rand(len(like_TD), width, device=like_TD.device) >= share
    return kept.to(like_TD.dtype) / (1 - share)


def _take(values: Tensor, indices: Tensor) -> Tensor:
    # On a CPU this has a much faster backward than `values[indices]`.
    return values.index_select(0, indices.flatten()).view(indices.shape)
