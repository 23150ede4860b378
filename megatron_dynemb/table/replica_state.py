"""What a replica that averages has changed since the last sync, and the average under way."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_dynemb.config import AllReduceHook
from megatron_dynemb.store import Records

_MAX_LOGS = 8


@dataclass(frozen=True, eq=False)
class PendingAverage:
    """A snapshot that is being averaged, and all else that enters the table with it."""

    rows: Records
    admission_counts: Records  # of the keys that no replica has stored
    handles: list[Any]  # shared by the tables of one reduction


class ReplicaState:
    """It stays empty unless the table's replicas average. policies/replica_sync.py uses it."""

    def __init__(self, hook: AllReduceHook | None = None) -> None:
        self.hook = hook
        self.pending: PendingAverage | None = None
        self._dirty_keys: list[Tensor] = []  # each step's pairs of (key, counted uses)

    @property
    def is_dirty(self) -> bool:
        """Whether a step has been taken since the last sync began."""
        return bool(self._dirty_keys)

    @property
    def in_sync(self) -> bool:
        return not self._dirty_keys and self.pending is None

    def set_hook(self, hook: AllReduceHook | None) -> None:
        self.hook = hook

    def log_step(self, keys_N: Tensor, uses_N: Tensor) -> None:
        self._dirty_keys.append(torch.stack([keys_N, uses_N], 1))
        if len(self._dirty_keys) > _MAX_LOGS:
            self._dirty_keys = [torch.stack(self.dirty_keys(), 1)]

    def dirty_keys(self) -> tuple[Tensor, Tensor]:
        """The keys that steps have touched since the last sync, sorted, and their counted uses."""
        log = torch.cat(self._dirty_keys)
        keys, index = log[:, 0].unique(return_inverse=True)
        return keys, torch.zeros_like(keys).index_add_(0, index, log[:, 1])

    def begin_average(self, average: PendingAverage) -> None:
        self.pending, self._dirty_keys = average, []

    def wait(self) -> None:
        """Waits for the reduction, if there is one. The average does not enter the table yet."""
        while self.pending is not None and self.pending.handles:
            self.pending.handles.pop(0).wait()

    def end_average(self) -> None:
        self.pending = None

    def clear(self) -> None:
        self.wait()
        self.pending, self._dirty_keys = None, []

    def move_to(self, device: torch.device) -> None:
        self._dirty_keys = [log.to(device) for log in self._dirty_keys]
