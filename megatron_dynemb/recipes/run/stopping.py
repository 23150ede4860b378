"""Turns Ctrl-C and SIGTERM on any rank into one decision of all ranks, between two steps."""

import signal
from typing import Any, Self

import torch
import torch.distributed as dist

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequests:
    """While it is entered, those signals are only noted. One that stays ignored was so before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._received = self._agreed = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        if self._agreed:
            return  # The process is about to end, and a repeated signal should not cut that short.
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._received:
            signal.raise_signal(self._received)

    def agree(self) -> int:
        """The number of a signal that some rank has had, or 0. Collective over all ranks."""
        number = torch.tensor(self._received, device=self._device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        self._agreed = int(number)
        return self._agreed

    def _note(self, number: int, frame: object) -> None:
        self._received = number
