"""One rank's state of a table: its shard, its place among the ranks, and the step in progress."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.config import LFU, LRU, AllReduceHook, OptimizerRule, TableSpec
from megatron_dynemb.errors import table_error
from megatron_dynemb.parallel.placement import Placement
from megatron_dynemb.parallel.recordings import Recording
from megatron_dynemb.parallel.working_set import WorkingSet
from megatron_dynemb.store import Shard

if TYPE_CHECKING:
    from megatron_dynemb.parallel.averaging import Sync
    from megatron_dynemb.parallel.fetch import Request


_UNSHARDED = Placement()


@dataclass
class Counters:
    """Running totals of this rank, for `Table.stats`."""

    hits: int = 0
    inserts: int = 0
    evictions: int = 0
    refusals: int = 0
    forgotten_counts: int = 0
    promotions: int = 0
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


class KeyCounts(NamedTuple):
    """Of the keys with a counted use in this step, how many the shard lacks and has."""

    new: int
    stored: int


def _nothing() -> None:
    return None


class ShardedTable:
    """State only: nothing here communicates."""

    def __init__(self, spec: TableSpec, device: torch.device = kernels.HOST) -> None:
        self.spec, self.name, self.dim = spec, spec.name, spec.dim
        self.device = kernels.canonical(device)
        self.shard = Shard(spec, self.device)
        # The admission counters: a small table whose rows are counts, and which forgets by LRU.
        counts = TableSpec(name=spec.name, dim=1, eviction=LRU())
        self.candidates = None if spec.admission is None else Shard(counts, self.device)
        self.clock = Clock()
        self.exports: list[Any] = []  # the tokens that deltas may start from
        self.bound: Placement | None = None
        self.counters = Counters()
        self.optimizer: Callable[[], Any] = _nothing  # a weak reference
        self.timers: Callable[[], Any] = _nothing  # Megatron's, if there are any
        self.rule: OptimizerRule | None = None
        self.steps = 0
        self.frozen = False

        self.outline = self.shard
        self._make_sets()
        self.early_requests: list[Request] = []
        self.recordings: list[Recording] = []  # of this step's bags that owners have pooled

        # For replicas that average.
        self.drift: list[Tensor] = []  # each step's (key, counted uses) since the last sync
        self.sync: Sync | None = None  # an average that has not entered the table yet
        self.all_reduce_hook: AllReduceHook | None = None

        self.epoch = 0  # counts ended working sets, so that a late backward is noticed
        self.has_gradient = False  # a backward has run on this rank
        self.finalized = False
        self.lost: str | None = None  # why this rank lacks part of the step's gradient
        self.awaiting_recompute = 0
        self.grad_scale = 1.0  # clips and loss scales that the sums have not had yet
        self.key_counts: KeyCounts | None = None  # once there is room for the step
        self.merged = False  # every replica holds the sum of all replicas

    def _make_sets(self) -> None:
        self.working = self._new_training_set()
        self.scratch = WorkingSet(self.outline)  # for one lookup that trains nothing
        self.upcoming = WorkingSet(self.outline)  # the next step's keys, routed early
        # Owners sum into the working set itself, unless that may be freed in mid-step or is wider.
        apart = self.spec.exchange.working_set_bytes is not None or self.outline is not self.shard
        self.sums = self._new_training_set(self.shard) if apart else self.working

    def _new_training_set(self, shard: Shard | None = None) -> WorkingSet:
        return WorkingSet(
            self.outline if shard is None else shard, with_scores=self.spec.takes_scores
        )

    def place(self, placement: Placement) -> None:
        """`outline` then tells lookups the rows' width and owners. By columns, it has no rows."""
        self.end_working_set()
        self.bound, spread, rank = placement, placement.spread, placement.channel.rank
        kernels.shard.set_spread(self.outline.view, rank, *spread)
        if spread.by_columns:
            # A rank that is no part still has a shard, which stays empty.
            columns, widest = (
                spread.columns(rank, self.dim) or range(1),
                -(-self.dim // spread.size),
            )
            self.shard = Shard(self.spec, self.device, columns, widest)
            self._make_sets()

    def move_to(self, device: torch.device) -> None:
        """Takes the rows and their state along, and ends the working set."""
        self.end_working_set()
        device, shards = kernels.canonical(device), {self.shard, self.outline, self.candidates}
        copies = {shard: shard.copy_to(device) for shard in shards if shard is not None}
        self.drift = [log.to(device) for log in self.drift]
        self.device, self.shard, self.outline = device, copies[self.shard], copies[self.outline]
        self.candidates = None if self.candidates is None else copies[self.candidates]
        self._make_sets()

    @property
    def key_counters(self) -> Counters:
        """Where to count what befalls keys, so that the ranks' sum has each key once."""
        return self.counters if self.bound is None or self.bound.counts_keys else Counters()

    @property
    def counted_rows(self) -> int:
        return len(self.shard) if self.bound is None or self.bound.counts_keys else 0

    def with_copies(self, slots: int) -> int:
        """How many times that many slots can appear in a message."""
        return slots if self.outline is self.shard else slots * self.placement.spread.size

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
        placement = self.placement
        # A peer's mean is over its own part of the batch.
        mean = placement.site.mean_scale * placement.peers.size
        return self.grad_scale * mean * self.spec.exchange.scale

    @property
    def is_full(self) -> bool:
        bound = self.spec.exchange.working_set_bytes
        return bound is not None and self._working_bytes() > bound

    def _working_bytes(self) -> int:
        total = self.working.nbytes
        for recording in self.recordings:
            total += 0 if recording.grad is None else recording.grad.nbytes
        return total

    @property
    def first_score(self) -> int:
        """The score of a row that is stored without one, outside a step."""
        return 0 if isinstance(self.spec.eviction, LFU) else self.clock.now

    def check_no_gradient(self, problem: str) -> None:
        if self.has_gradient:
            advice = "call the optimizer's step() or zero_grad() first"
            raise table_error(self.name, f"{problem}; {advice}")

    def check_nothing_lost(self) -> None:
        if self.lost is not None:
            advice = "call zero_grad() on all ranks, and run the step again"
            raise table_error(self.name, f"part of its gradient was lost ({self.lost}); {advice}")

    def reopen(self) -> None:
        """Readies the sums for more gradient, which earlier scales and merges must not reach."""
        if self.merged and self.placement.replicas.rank > 0:
            self.sums.discard_gradients()
        elif self.grad_scale != 1.0:
            for working_set in {self.working, self.sums}:
                working_set.scale_gradients(self.grad_scale)
        self.grad_scale, self.merged, self.finalized = 1.0, False, False
        self.key_counts = None

    def open_for_gradient(self) -> None:
        self.reopen()
        self.has_gradient = True

    def discard_gradients(self) -> None:
        """Slots stay: a live graph or a prefetch may need them."""
        self.working.discard_gradients()
        if self.sums is not self.working:
            self.sums.discard_gradients()
        for recording in self.recordings:
            recording.take()
        self._forget_gradients()

    def replace_working_set(self) -> None:
        """Frees the slots in mid-step. Their gradients must have been sent."""
        retired, self.working = self.working, self._new_training_set()
        retired.hand_over(self.working)

    def end_working_set(self) -> None:
        self.note_peak()
        self.working.clear()
        if self.sums is not self.working:
            self.sums.clear()
        self.recordings = []
        self.epoch += 1
        self.finalized = False
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        self.grad_scale, self.merged, self.has_gradient = 1.0, False, False
        self.awaiting_recompute, self.lost, self.key_counts = 0, None, None

    def note_peak(self) -> None:
        counters = self.counters
        counters.working_set_peak_bytes = max(
            counters.working_set_peak_bytes, self._working_bytes()
        )
