"""Raises when a table gets gradients that no optimizer applies.

A table is not a Parameter, so an ordinary optimizer skips it silently. To catch that, a hook sees
the steps of all optimizers while a table that was never stepped has a gradient. Once the table has
been stepped, the hook is removed.
"""

import gc
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from megatron_dynemb import patches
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
    """What has happened since a table got a gradient that is not applied yet."""

    backwards: int = 0
    steps_by_optimizer: Counter[int] = field(default_factory=Counter)
    job: Any = field(default_factory=lambda: dist.group.WORLD)

    @property
    def job_has_ended(self) -> bool:
        """Megatron's in-process restart remakes the process groups, and leaves the old model."""
        return self.job is not None and self.job is not dist.group.WORLD


_waiting: WeakKeyDictionary[ShardedTable, _Wait] = WeakKeyDictionary()
_hook: RemovableHandle | None = None


def note_gradients(tables: Iterable[ShardedTable]) -> None:
    """Records that a backward pass gave these tables gradients. Raises after too many unused."""
    for table in tables:
        unowned = table.optimizer.owner is None
        if unowned or table.optimizer.steps == 0:
            _watch_optimizers()
            wait = _waiting.setdefault(table, _Wait())
            wait.backwards += 1
            if unowned and wait.backwards > PATIENCE_IN_BACKWARDS:
                raise _give_up(table)


def note_used(tables: Iterable[ShardedTable]) -> None:
    """Stops watching tables whose gradients were applied or read, or whose job has ended."""
    for table in tables if _waiting else ():
        _waiting.pop(table, None)
    _remove_idle_hook()


def _watch_optimizers() -> None:
    global _hook
    if _hook is None:
        register = patches.get("torch.optim.optimizer.register_optimizer_step_pre_hook")
        _hook = register(_before_any_step)


def _remove_idle_hook() -> None:
    global _hook
    # This may run inside torch's loop over the global hooks. That loop fails if one is removed
    # while others are still to come, so ours stays, doing nothing, as long as it is not alone.
    if _hook is not None and not _waiting and len(_hook.hooks_dict_ref() or ()) <= 1:
        _hook.remove()
        _hook = None


def _before_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    note_used([table for table, wait in _waiting.items() if wait.job_has_ended])
    for wait in _waiting.values():
        wait.steps_by_optimizer[id(optimizer)] += 1
    if _overdue(optimizer):
        gc.collect()  # a table of a model that was thrown away is nobody's mistake
        for table in _overdue(optimizer):
            raise _give_up(table)
        _remove_idle_hook()


def _overdue(optimizer: torch.optim.Optimizer) -> list[ShardedTable]:
    return [
        table
        for table, wait in _waiting.items()
        if table.optimizer.owner is None
        or wait.steps_by_optimizer[id(optimizer)] > PATIENCE_IN_STEPS
    ]


def _give_up(table: ShardedTable) -> TableError:
    note_used([table])
    return table_error(
        table.name, _NO_OPTIMIZER if table.optimizer.owner is None else _NEVER_STEPPED
    )
