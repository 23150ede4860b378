"""Where a table's rows live.

By default a table's shard group is all ranks of the job, or under Megatron of its pipeline stage.
`group_size` cuts those into groups of consecutive ranks, each with a replica of the table. Ranks
and hosts in these options count within the shard group.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from megatron_dynemb.config.checks import OptionError, check_choice, check_integer, check_kind

AllReduceHook = Callable[[list[Any], Any], Any]
"""Averages tensors in place over a process group. It may return handles that have `wait()`."""


@dataclass(frozen=True)
class Average:
    """Replicas step alone, and every so many steps average the rows that any has changed."""

    every: int = 1
    _: KW_ONLY
    asynchronous: bool = False
    """The average travels during the next forward, and enters the table at the next step."""
    hook: AllReduceHook | None = field(default=None, repr=False)

    def _check(self) -> None:
        check_integer("Average.every", self.every, 1)
        check_choice("Average.asynchronous", self.asynchronous, True, False)
        if self.hook is not None and not callable(self.hook):
            raise OptionError(f"Average.hook must be a function, not {self.hook!r}")


@dataclass(frozen=True, kw_only=True)
class _Grouped:
    group_size: int | None = None
    sync: Average | None = None
    """Unset, replicas merge their gradients in finalize, which is exact."""

    def _check(self) -> None:
        kind = type(self).__name__
        if self.group_size is not None:
            check_integer(f"{kind}.group_size", self.group_size, 1)
        if self.sync is not None:
            check_kind(f"{kind}.sync", self.sync, Average)
            self.sync._check()
            if self.group_size is None:
                raise OptionError(f"{kind}.sync needs a group_size, or there are no replicas")


@dataclass(frozen=True, kw_only=True)
class RowWise(_Grouped):
    """Each rank owns a range of the keys' hashes."""


@dataclass(frozen=True, kw_only=True)
class TableWise(_Grouped):
    """One rank owns the whole table. Unset, it is chosen to balance the tables."""

    rank: int | None = None

    def _check(self) -> None:
        super()._check()
        if self.rank is not None:
            check_integer("TableWise.rank", self.rank, 0)


@dataclass(frozen=True, kw_only=True)
class TableRowWise(_Grouped):
    """The rows are spread over the ranks of one host. Unset, it is chosen to balance the tables."""

    host: int | None = None
    ranks_per_host: int | None = None
    """Unset, a host is the ranks of one machine and `torchrun` node."""

    def _check(self) -> None:
        super()._check()
        if self.host is not None:
            check_integer("TableRowWise.host", self.host, 0)
        if self.ranks_per_host is not None:
            check_integer("TableRowWise.ranks_per_host", self.ranks_per_host, 1)


@dataclass(frozen=True, kw_only=True)
class ColumnWise(_Grouped):
    """`parts` ranks each hold some columns of every row. Unset, as many as there can be."""

    parts: int | None = None

    def _check(self) -> None:
        super()._check()
        if self.parts is not None:
            check_integer("ColumnWise.parts", self.parts, 1)


@dataclass(frozen=True, kw_only=True)
class Replicated:
    """Every rank holds the whole table, so lookups are local."""

    group_size: ClassVar[int] = 1
    sync: Average | None = None

    def _check(self) -> None:
        if self.sync is not None:
            check_kind("Replicated.sync", self.sync, Average)
            self.sync._check()


Sharding = RowWise | TableWise | TableRowWise | ColumnWise | Replicated
