"""Makes process groups of our own, which keep table traffic out of the dense collectives' order."""

from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from megatron_dynemb.comm import shared_memory
from megatron_dynemb.comm.group import Group

Ranks = tuple[int, ...]

# For each default process group, the groups made so far, by their ranks and whether those share
# memory. None where this rank is no member.
_groups: WeakKeyDictionary[Any, dict[tuple[Ranks, bool], Group | None]] = WeakKeyDictionary()


def timeout_of(process_group: dist.ProcessGroup) -> timedelta:
    device = dist.get_backend_config(process_group).partition(":")[0]
    backend: Any = process_group._get_backend(torch.device(device))
    return backend.options._timeout


def group_of(ranks: Ranks, timeout: timedelta, *, share_memory: bool) -> Group | None:
    """Returns the group, or None on other ranks. Collective over the job, the first time."""
    known = _groups.setdefault(dist.group.WORLD, {})
    if (ranks, share_memory) not in known:
        count = 2 if len(ranks) > 1 else 0
        process_groups = [dist.new_group(list(ranks), timeout, _backends()) for _ in range(count)]
        group = None
        if dist.get_rank() in ranks:
            group = Group(ranks, ranks.index(dist.get_rank()), *process_groups)
            if share_memory:
                group.use_shared_memory(shared_memory.connect(process_groups[0], timeout))
        known[ranks, share_memory] = group
    return known[ranks, share_memory]


def _backends() -> str:
    """gloo for the host, and for other devices what the default group has, such as NCCL."""
    pairs = (pair.split(":") for pair in dist.get_backend_config().split(","))
    others = [f"{device}:{name}" for device, name in pairs if device != "cpu" and name != "gloo"]
    return ",".join(["cpu:gloo", *others]) if others else "gloo"
