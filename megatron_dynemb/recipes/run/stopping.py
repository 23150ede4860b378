"""Makes all ranks stop after the same step when any of them gets Ctrl-C or SIGTERM."""

import signal
from typing import Any, Self

import torch
import torch.distributed as dist

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequests:
    """Records SIGINT and SIGTERM inside its context, unless they were already being ignored."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._received = self._stop_signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                self._previous[number] = signal.signal(number, self._record)
        return self

    def __exit__(self, *error: object) -> None:
        if self._stop_signal:
            return  # The process is about to end, and a repeated signal should not cut that short.
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._received:
            signal.raise_signal(self._received)

    def poll(self) -> int:
        """Returns a signal that any rank received, or 0. All-reduces over all ranks."""
        number = torch.tensor(self._received, device=self._device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        self._stop_signal = int(number)
        return self._stop_signal

    def _record(self, number: int, frame: object) -> None:
        self._received = number
