"""One rank's state of a table: its shard, its place among the ranks, and the step in progress."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from megatron_dynemb.config import LRU, OptimizerRule, TableSpec
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.parallel.channel import Channel
from megatron_dynemb.parallel.working_set import WorkingSet
from megatron_dynemb.store import Shard

if TYPE_CHECKING:
    from megatron_dynemb.parallel.fetch import Request


@dataclass(frozen=True, kw_only=True)
class Placement:
    channel: Channel
    """The ranks that the rows are spread over."""
    replicas: Channel
    """The ranks that hold the same keys as this one: one in each stage that has the table."""
    column: int = 0
    replica_column: int = 0
    mean_scale: float = 1.0
    """Turns the sum over ranks into the gradient that the dense parameters get."""
    tp_rank: int = 0


_ALONE = Channel()
_UNSHARDED = Placement(channel=_ALONE, replicas=_ALONE)


@dataclass
class Counters:
    """Running totals of this rank, for `Table.stats`."""

    hits: int = 0
    inserts: int = 0
    evictions: int = 0
    refusals: int = 0
    forgotten_counts: int = 0
    ids: int = 0
    distinct_ids: int = 0
    bytes_sent: int = 0
    working_set_peak_bytes: int = 0


@dataclass
class Clock:
    """A table's time. Unlike the optimizer's step count, it outlives the optimizer."""

    steps: int = 0
    latest_score: int | None = None

    @property
    def now(self) -> int:
        return self.steps if self.latest_score is None else self.latest_score


def _nothing() -> None:
    return None


class ShardedTable:
    """State only: nothing here communicates."""

    def __init__(self, spec: TableSpec) -> None:
        self.spec, self.name, self.dim = spec, spec.name, spec.dim
        self.shard = Shard(spec)
        # The admission counters: a small table whose rows are counts, and which forgets by LRU.
        counts = TableSpec(name=spec.name, dim=1, eviction=LRU())
        self.candidates = None if spec.admission is None else Shard(counts)
        self.clock = Clock()
        self.exports: list[Any] = []  # the tokens that deltas may start from
        self.bound: Placement | None = None
        self.counters = Counters()
        self.optimizer: Callable[[], Any] = _nothing  # a weak reference
        self.timers: Callable[[], Any] = _nothing  # Megatron's, if there are any
        self.rule: OptimizerRule | None = None
        self.steps = 0

        self.working = self._new_training_set()
        self.scratch = WorkingSet(self.shard)  # for one lookup that trains nothing
        self.upcoming = WorkingSet(self.shard)  # the next step's keys, routed early
        self.early_requests: list[Request] = []
        # Owners sum into the working set itself, unless that may be freed in mid-step.
        bounded = spec.exchange.working_set_bytes is not None
        self.sums = self._new_training_set() if bounded else self.working

        self.epoch = 0  # counts ended working sets, so that a late backward is noticed
        self.has_gradient = False  # a backward has run on this rank
        self.finalized = False
        self.awaiting_recompute = 0
        self.grad_scale = 1.0  # clips and loss scales that the sums have not had yet
        self.merged = False  # every replica holds the sum of all replicas

    def _new_training_set(self) -> WorkingSet:
        return WorkingSet(self.shard, with_scores=self.spec.takes_scores)

    @property
    def placement(self) -> Placement:
        if self.bound is not None:
            return self.bound
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise table_error(
                self.name,
                "it is not sharded over the ranks, so no optimizer steps it. Under Megatron, use "
                "mcore.DistributedDataParallel and mcore.get_megatron_optimizer in place of "
                "Megatron's own. Otherwise make a de.EmbeddingOptimizer(model), or call "
                "de.shard(model), before using the table",
            )
        return _UNSHARDED

    @property
    def total_scale(self) -> float:
        """The gradient is the sums times this."""
        return self.grad_scale * self.placement.mean_scale * self.spec.exchange.scale

    @property
    def is_full(self) -> bool:
        bound = self.spec.exchange.working_set_bytes
        return bound is not None and self.working.nbytes > bound

    def reopen(self) -> None:
        """Readies the sums for more gradient, which earlier scales and merges must not reach."""
        if self.merged and self.placement.replicas.rank > 0:
            self.sums.discard_gradients()
        elif self.grad_scale != 1.0:
            for working_set in {self.working, self.sums}:
                working_set.scale_gradients(self.grad_scale)
        self.grad_scale, self.merged, self.finalized = 1.0, False, False

    def discard_gradients(self) -> None:
        """Slots stay: a live graph or a prefetch may need them."""
        for working_set in {self.working, self.sums}:
            working_set.discard_gradients()
        self._forget_gradients()

    def replace_working_set(self) -> None:
        """Frees the slots in mid-step. Their gradients must have been sent."""
        self.note_peak()
        retired, self.working = self.working, self._new_training_set()
        retired.hand_over(self.working)

    def end_working_set(self) -> None:
        self.note_peak()
        for working_set in {self.working, self.sums}:
            working_set.clear()
        self.epoch += 1
        self.finalized = False
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        self.grad_scale, self.merged, self.has_gradient = 1.0, False, False
        self.awaiting_recompute = 0

    def note_peak(self) -> None:
        counters = self.counters
        counters.working_set_peak_bytes = max(counters.working_set_peak_bytes, self.working.nbytes)


def by_channel(
    tables: Iterable[ShardedTable], *, replicas: bool = False
) -> list[tuple[Channel, list[ShardedTable]]]:
    """Tables grouped by their shard or replica group, in an order that all ranks share."""
    groups: dict[Channel, list[ShardedTable]] = {}
    for table in sorted(tables, key=lambda table: table.name):
        placement = table.placement
        groups.setdefault(placement.replicas if replicas else placement.channel, []).append(table)
    return sorted(groups.items(), key=lambda group: group[0].ranks)


def on_all_ranks(
    what: str, tables: Sequence[ShardedTable], action: Callable[[ShardedTable], None]
) -> None:
    """Runs a local action for each table. If one fails, all ranks that hold the tables raise."""
    failure: Exception | None = None
    try:
        for table in tables:
            action(table)
    except Exception as error:
        failure = error
    # Shard groups first, so that each rank can pass what it has learnt on to its replicas.
    for channel, _ in by_channel(tables) + by_channel(tables, replicas=True):
        if channel.size > 1:
            try:
                with channel.sharing_errors(what):
                    if failure is not None:
                        raise failure
                channel.agree(what)
            except TableError as shared:
                failure = shared
    if failure is not None:
        raise failure


def describe(operation: str, tables: Iterable[ShardedTable]) -> str:
    """An operation in words. Ranks compare these to see that they agree."""
    return f"{operation} of table " + ", ".join(repr(table.name) for table in tables)
