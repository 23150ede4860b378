"""Where a table lives, as one rank sees it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.comm.group import ALONE, Group
from megatron_dynemb.comm.handshake import name_ranks


class ShardRanks(NamedTuple):
    """The ranks of the shard group that hold the table; `ShardRanks` of csrc/common/shard.h."""

    first: int = 0
    size: int = 1
    by_columns: bool = False

    @property
    def holders(self) -> range:
        return range(self.first, self.first + self.size)

    def owners(self, keys_N: Tensor) -> Tensor:
        """The rank that answers for each key. In a column-wise table, that is the first part."""
        count = 1 if self.by_columns else self.size
        return kernels.shard.owners(keys_N.contiguous(), count).add_(self.first)

    def columns(self, rank: int, dim: int) -> range:
        """The columns that a rank has of the rows that it holds."""
        if rank not in self.holders:
            return range(0)
        if not self.by_columns:
            return range(dim)
        part = rank - self.first
        return range(dim * part // self.size, dim * (part + 1) // self.size)


class ParallelContext(NamedTuple):
    """This rank's place in the job's parallel layout."""

    stage: object = None
    """Ranks with equal stages shard their tables together."""
    mean_scale: float = 1.0
    """Turns a sum over the stage's ranks into the gradient that the dense parameters get."""
    tp_rank: int = 0
    tp_size: int = 1
    tie_stages: bool = False
    """Tables of one name on several stages are replicas of one table."""


@dataclass(frozen=True, kw_only=True)
class Placement:
    context: ParallelContext = ParallelContext()  # noqa: RUF009 - immutable
    shard_group: Group = ALONE
    """The ranks that look up from one copy of the table."""
    shard_ranks: ShardRanks = ShardRanks()  # noqa: RUF009 - immutable
    replica_group: Group = ALONE
    """The ranks that hold what this one does, and merge their gradients with it."""
    averaging_group: Group = ALONE
    """The ranks that hold what this one does, step alone, and average their rows with it."""
    table_index: int = 0
    """The table's place in the handshakes of the shard group."""
    replica_table_index: int = 0

    @property
    def replica_id(self) -> int:
        """Which copy of the table this rank's shard group has. Checkpoints store copy 0."""
        return self.replica_group.rank * self.averaging_group.size + self.averaging_group.rank

    @property
    def norm_share(self) -> float:
        """This copy's weight in a norm. Exact replicas count once, and others by their mean."""
        return (self.replica_group.rank == 0) / self.averaging_group.size

    @property
    def counts_keys(self) -> bool:
        """Several ranks have each key of a column-wise table, and only the first counts it."""
        return not self.shard_ranks.by_columns or self.shard_group.rank == self.shard_ranks.first

    def describe(self, dim: int) -> str:
        holders = self.shard_ranks.holders
        ranks = [self.shard_group.ranks[rank] for rank in holders]
        if self.shard_ranks.by_columns:
            pairs = zip(
                (self.shard_ranks.columns(rank, dim) for rank in holders), ranks, strict=True
            )
            text = "columns " + ", ".join(f"{c.start}:{c.stop} on rank {r}" for c, r in pairs)
        else:
            text = f"rows on {name_ranks(ranks)}"
        if self.replica_group.size > 1:
            text += f", one of {self.replica_group.size} exact replicas"
        if self.averaging_group.size > 1:
            text += f", one of {self.averaging_group.size} replicas that average"
        groups = self.shard_group, self.replica_group, self.averaging_group
        if any(group.shared_memory is not None for group in groups):
            text += ", with shared memory"
        return text
