"""Where a table lives, as one rank sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.parallel.channel import Channel


class Spread(NamedTuple):
    """The ranks of the shard group that hold the table; `Spread` of csrc/common/shard.h."""

    first: int = 0
    size: int = 1
    by_columns: bool = False

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.size)

    def owners(self, keys_N: Tensor) -> Tensor:
        """A rank that can answer for each key. By columns, any could, and it is the first."""
        count = 1 if self.by_columns else self.size
        return kernels.shard.owners(keys_N.contiguous(), count).add_(self.first)

    def columns(self, rank: int, dim: int) -> range:
        """The columns that a rank has of the rows that it holds."""
        if rank not in self.ranks:
            return range(0)
        if not self.by_columns:
            return range(dim)
        part = rank - self.first
        return range(dim * part // self.size, dim * (part + 1) // self.size)


class Site(NamedTuple):
    """Where a rank stands in the job."""

    stage: object = None
    """Ranks with equal stages shard their tables together."""
    mean_scale: float = 1.0
    """Turns a sum over the stage's ranks into the gradient that the dense parameters get."""
    tp_rank: int = 0
    tp_size: int = 1
    tie_stages: bool = False
    """Tables of one name on several stages are replicas of one table."""


ALONE = Channel()


@dataclass(frozen=True, kw_only=True)
class Placement:
    site: Site = Site()  # noqa: RUF009 - immutable
    channel: Channel = ALONE
    """The shard group: ranks that look up from one copy of the table."""
    spread: Spread = Spread()  # noqa: RUF009 - immutable
    replicas: Channel = ALONE
    """The ranks that hold what this one does, and merge their gradients with it."""
    peers: Channel = ALONE
    """The ranks that hold what this one does, step alone, and average with it."""
    column: int = 0
    replica_column: int = 0

    @property
    def copy(self) -> int:
        """Which copy of the table this rank's shard group has. Copy 0 speaks for all."""
        return self.replicas.rank * self.peers.size + self.peers.rank

    @property
    def norm_share(self) -> float:
        """This copy's weight in a norm: exact replicas count once, and peers by their mean."""
        return (self.replicas.rank == 0) / self.peers.size

    @property
    def counts_keys(self) -> bool:
        """By columns, several ranks have each key, and only the first counts it."""
        return not self.spread.by_columns or self.channel.rank == self.spread.first

    def describe(self, dim: int) -> str:
        ranks = [self.channel.ranks[rank] for rank in self.spread.ranks]
        if self.spread.by_columns:
            cuts = (self.spread.columns(rank, dim) for rank in self.spread.ranks)
            pairs = zip(cuts, ranks, strict=True)
            text = "columns " + ", ".join(f"{c.start}:{c.stop} on rank {r}" for c, r in pairs)
        else:
            text = f"rows on {name_ranks(ranks)}"
        if self.replicas.size > 1:
            text += f", one of {self.replicas.size} exact replicas"
        if self.peers.size > 1:
            text += f", one of {self.peers.size} replicas that average"
        if any(each.memory is not None for each in (self.channel, self.replicas, self.peers)):
            text += ", with shared memory"
        return text


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]}-{ranks[-1]}"
    return "ranks " + ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
