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
        # Each step's pairs of (key, counted uses). A key that it has not touched has -1 uses.
        self.logs: list[Tensor] = []

    @property
    def is_dirty(self) -> bool:
        """Whether a step has been taken since the last sync began."""
        return bool(self.logs)

    @property
    def in_sync(self) -> bool:
        return not self.logs and self.pending is None

    def set_hook(self, hook: AllReduceHook | None) -> None:
        self.hook = hook

    @property
    def has_long_log(self) -> bool:
        return len(self.logs) > _MAX_LOGS

    def log_step(self, log_N2: Tensor) -> None:
        self.logs.append(log_N2)

    def replace_log(self, merged_N2: Tensor) -> None:
        self.logs = [merged_N2]

    def begin_average(self, average: PendingAverage) -> None:
        self.pending, self.logs = average, []

    def wait(self) -> None:
        """Waits for the reduction, if there is one. The average does not enter the table yet."""
        while self.pending is not None and self.pending.handles:
            self.pending.handles.pop(0).wait()

    def end_average(self) -> None:
        self.pending = None

    def clear(self) -> None:
        self.wait()
        self.pending, self.logs = None, []

    def move_to(self, device: torch.device) -> None:
        self.logs = [log.to(device) for log in self.logs]
