"""Python objects between ranks: for set-up, checkpoints and error reports, and never in a step."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def all_gather_object(value: T, process_group: dist.ProcessGroup | None) -> list[T]:
    """Returns each rank's value, in rank order. Collective over the process group."""
    values: list[Any] = [None] * dist.get_world_size(process_group)
    dist.all_gather_object(values, value, process_group)
    return values
