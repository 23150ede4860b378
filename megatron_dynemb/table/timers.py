"""Marks the phases of a step for torch's profiler and Megatron's timers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch

from megatron_dynemb.table.sharded_table import ShardedTable

Phase = Literal["lookup", "accumulate", "exchange", "update"]

_UNMARKED = nullcontext()
# Megatron's timers wait for the GPU, so like its own, those of each microbatch need level 2.
_LOG_LEVELS = {"lookup": 2, "accumulate": 2, "exchange": 1, "update": 1}


def phase(name: Phase, table: ShardedTable) -> AbstractContextManager[None]:
    """Runs the block in a range and a timer called `dynemb-<name>`, if either is switched on."""
    timers = table.timers()
    if timers is None and not torch.autograd._profiler_enabled():
        return _UNMARKED
    return _marked(f"dynemb-{name}", timers, _LOG_LEVELS[name])


@contextmanager
def _marked(name: str, timers: Any, log_level: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.profiler.record_function(name))
        if timers is not None:
            timer = timers(name, log_level=log_level)
            timer.start()
            stack.callback(timer.stop)
        yield
