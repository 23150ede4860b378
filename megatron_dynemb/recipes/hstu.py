"""The HSTU encoder of Zhai et al. 2024, "Actions Speak Louder than Words" (arXiv 2402.17152).

Shapes: B sequences, T positions, D model width, H heads, K width of a head.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Two buckets for each doubling of the gap in minutes; the last starts at about six years.
TIME_BUCKETS = 44


@dataclass(frozen=True, kw_only=True)
class Gaps:
    """How far position t (rows) lies after position s (columns), in positions and in time."""

    positions_TT: Tensor
    time_buckets_BTT: Tensor
    causal_TT: Tensor

    @classmethod
    def between(cls, seconds_BT: Tensor) -> "Gaps":
        """Gaps from each position's own time: that of the event to predict is not known yet."""
        steps_T = torch.arange(seconds_BT.shape[1], device=seconds_BT.device)
        positions_TT = steps_T[:, None] - steps_T
        minutes_BTT = (seconds_BT[:, :, None] - seconds_BT[:, None, :]).clamp(min=0) / 60
        buckets_BTT = (2 * torch.log2(1 + minutes_BTT)).long().clamp(max=TIME_BUCKETS - 1)
        return cls(
            positions_TT=positions_TT.clamp(min=0),
            time_buckets_BTT=buckets_BTT,
            causal_TT=positions_TT >= 0,
        )


class RelativeBias(nn.Module):
    """A learned attention bias for each gap in position, plus one for each gap in time."""

    def __init__(self, max_length: int) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.zeros(max_length))
        self.time = nn.Parameter(torch.zeros(TIME_BUCKETS))

    def forward(self, gaps: Gaps) -> Tensor:
        return _take(self.position, gaps.positions_TT) + _take(self.time, gaps.time_buckets_BTT)


class HSTUBlock(nn.Module):
    """Pointwise attention and a gate, in place of softmax attention and a feed-forward layer."""

    def __init__(self, *, dim: int, heads: int, max_length: int) -> None:
        super().__init__()
        if dim % heads:
            raise ValueError(f"{heads} heads do not divide a width of {dim}")
        self.heads = heads
        self.max_length = max_length
        self.uvqk = nn.Linear(dim, 4 * dim, bias=False)
        self.bias = RelativeBias(max_length)
        self.out = nn.Linear(dim, dim)

    def forward(self, x_BTD: Tensor, gaps: Gaps) -> Tensor:
        u_BTD, *vqk = F.silu(self.uvqk(_normalize(x_BTD))).chunk(4, dim=-1)
        v_BHTK, q_BHTK, k_BHTK = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in vqk)
        # No softmax, so the sum keeps how much evidence there is. The divisor is a constant:
        # the padded length would make a result depend on the rest of the microbatch.
        weights_BHTT = F.silu(q_BHTK @ k_BHTK.mT + self.bias(gaps)[:, None])
        weights_BHTT = weights_BHTT * (gaps.causal_TT / self.max_length)
        attended_BTD = (weights_BHTT @ v_BHTK).transpose(1, 2).flatten(2)
        return x_BTD + self.out(_normalize(attended_BTD) * u_BTD)


class HSTU(nn.Module):
    """A causal stack of blocks. Padding belongs at the end, where causality hides it."""

    def __init__(self, *, dim: int, blocks: int, heads: int, max_length: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            HSTUBlock(dim=dim, heads=heads, max_length=max_length) for _ in range(blocks)
        )

    def forward(self, x_BTD: Tensor, gaps: Gaps) -> Tensor:
        for block in self.blocks:
            x_BTD = block(x_BTD, gaps)
        return _normalize(x_BTD)


def _normalize(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def _take(values: Tensor, indices: Tensor) -> Tensor:
    # On a CPU this has a much faster backward than `values[indices]`.
    return values.index_select(0, indices.flatten()).view(indices.shape)
