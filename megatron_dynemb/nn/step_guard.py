"""Raises when a table gets gradients that no optimizer applies.

A table is no Parameter, so an ordinary optimizer passes over it without a word. The sign is that
other optimizers step while the table's gradient waits.
"""

import functools
import gc
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.table.sharded_table import ShardedTable

# A table may be stepped less often than the dense parameters, but its first step must come.
PATIENCE_IN_STEPS = 100
# For loops that have no torch optimizer at all.
PATIENCE_IN_BACKWARDS = 1000

_NO_OPTIMIZER = (
    "it has gradients, but no optimizer steps it, so it would stay untrained. Under Megatron, use "
    "mcore.DistributedDataParallel and mcore.get_megatron_optimizer in place of Megatron's own. "
    "Otherwise make a de.EmbeddingOptimizer(model) and call its step(). To leave the table as it "
    "is, call requires_grad_(False) on it"
)
_NEVER_STEPPED = (
    f"another optimizer has taken {PATIENCE_IN_STEPS} steps and the table's own has taken none, so "
    "it is staying untrained. Call step() on the de.EmbeddingOptimizer too"
)


@dataclass
class _Wait:
    backwards: int = 0
    steps_by_optimizer: Counter[int] = field(default_factory=Counter)
    job: Any = field(default_factory=lambda: dist.group.WORLD)

    @property
    def job_has_ended(self) -> bool:
        """Megatron's in-process restart remakes the process groups, and leaves the old model."""
        return self.job is not None and self.job is not dist.group.WORLD


_waiting: WeakKeyDictionary[ShardedTable, _Wait] = WeakKeyDictionary()


def note_gradients(tables: Iterable[ShardedTable]) -> None:
    for table in tables:
        unowned = table.optimizer.owner is None
        if unowned or table.optimizer.steps == 0:
            _watch_optimizers()
            wait = _waiting.setdefault(table, _Wait())
            wait.backwards += 1
            if unowned and wait.backwards > PATIENCE_IN_BACKWARDS:
                raise _give_up(table)


def note_used(tables: Iterable[ShardedTable]) -> None:
    """The tables' gradients were applied, or the user has read them, or their job has ended."""
    for table in tables if _waiting else ():
        _waiting.pop(table, None)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _waiting:
        return
    note_used([table for table, wait in _waiting.items() if wait.job_has_ended])
    for wait in _waiting.values():
        wait.steps_by_optimizer[id(optimizer)] += 1
    if _overdue(optimizer):
        gc.collect()  # a table of a model that was thrown away is nobody's mistake
        for table in _overdue(optimizer):
            raise _give_up(table)


def _overdue(optimizer: torch.optim.Optimizer) -> list[ShardedTable]:
    return [
        table
        for table, wait in _waiting.items()
        if table.optimizer.owner is None
        or wait.steps_by_optimizer[id(optimizer)] > PATIENCE_IN_STEPS
    ]


def _give_up(table: ShardedTable) -> TableError:
    del _waiting[table]
    return table_error(
        table.name, _NO_OPTIMIZER if table.optimizer.owner is None else _NEVER_STEPPED
    )
