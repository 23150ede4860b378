"""Makes process groups of our own, which keep table traffic out of the dense collectives' order."""

from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from megatron_dynemb.comm import shared_memory
from megatron_dynemb.comm.group import Group
from megatron_dynemb.kernels import HOST

Ranks = tuple[int, ...]

_NCCL_SETTINGS = "cga_cluster_size", "max_ctas", "min_ctas", "net_name"  # those that Megatron sets


class Transport(NamedTuple):
    """What carries a group's handshakes: gloo, unless this says otherwise."""

    device_type: str = "cpu"
    """For another type, the job's backend for it carries everything, and the group has no gloo."""
    shared_memory: bool = False


# For each default process group, the groups made so far. None where this rank is no member.
_groups: WeakKeyDictionary[Any, dict[tuple[Ranks, Transport], Group | None]] = WeakKeyDictionary()


def accelerator_backends() -> dict[str, str]:
    """The job's backends other than gloo, such as NCCL, by the type of their device."""
    pairs = (pair.split(":") for pair in dist.get_backend_config().split(","))
    return {device: name for device, name in pairs if device != "cpu" and name != "gloo"}


def timeout_of(process_group: dist.ProcessGroup) -> timedelta:
    device = dist.get_backend_config(process_group).partition(":")[0]
    backend: Any = process_group._get_backend(torch.device(device))
    return backend.options._timeout


def group_of(ranks: Ranks, transport: Transport, like: dist.ProcessGroup) -> Group | None:
    """Returns the group, or None on other ranks. Collective over the job, the first time.

    A new one takes the timeout and the NCCL options of the process group `like`.
    """
    known = _groups.setdefault(dist.group.WORLD, {})
    if (ranks, transport) not in known:
        known[ranks, transport] = _new_group(ranks, transport, like)
    return known[ranks, transport]


def made_for_this_rank() -> set[Group]:
    made = _groups.get(dist.group.WORLD, {}) if dist.is_initialized() else {}
    return {group for group in made.values() if group is not None}


def _new_group(ranks: Ranks, transport: Transport, like: dist.ProcessGroup) -> Group | None:
    if len(ranks) == 1:
        return Group(ranks) if dist.get_rank() in ranks else None
    # Only all ranks can make a process group, so the one for prefetches is made now too. NCCL
    # gives it a communicator only once it is used.
    process_groups = [_new_process_group(ranks, transport, like) for _ in range(2)]
    if dist.get_rank() not in ranks:
        return None
    device = HOST
    if transport.device_type != "cpu":
        index = torch.get_device_module(transport.device_type).current_device()
        device = torch.device(transport.device_type, index)
    group = Group(ranks, ranks.index(dist.get_rank()), process_groups[0], process_groups[1], device)
    if transport.shared_memory:
        group.use_shared_memory(shared_memory.connect(process_groups[0], timeout_of(like)))
    if device is not HOST:
        group.handshake("connecting")  # NCCL takes its memory now, and not in the first step
    return group


def _new_process_group(ranks: Ranks, transport: Transport, like: dist.ProcessGroup) -> Any:
    backends = [f"{device}:{name}" for device, name in accelerator_backends().items()]
    if transport.device_type == "cpu":
        backend, options = ",".join(["cpu:gloo", *backends]) if backends else "gloo", None
    else:
        backend = accelerator_backends()[transport.device_type]
        options = _options_like(like) if backend == "nccl" else None
    return dist.new_group(list(ranks), timeout_of(like), backend, options)


def _options_like(process_group: dist.ProcessGroup) -> Any:
    if "cuda:nccl" not in dist.get_backend_config(process_group):
        return None
    backend: Any = process_group._get_backend(torch.device("cuda"))
    return copy_nccl_options(backend.options)


def copy_nccl_options(theirs: Any) -> Any:
    """torch writes a group's name and ranks into its options, so two groups cannot share them."""
    ours = type(theirs)(is_high_priority_stream=theirs.is_high_priority_stream)
    ours._timeout = theirs._timeout
    for name in _NCCL_SETTINGS:
        if (value := getattr(theirs.config, name)) is not None:
            setattr(ours.config, name, value)
    return ours
