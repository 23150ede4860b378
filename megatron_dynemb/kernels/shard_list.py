"""Kernels that reach several shards by key. None of them waits.

Keys lie in one array, those of one shard after another's, and `counts` has each shard's number.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import (
    NULL,
    SetView,
    ShardView,
    address,
    device_of,
    empty,
    native,
    run,
)


def find(shards: list[ShardView], places_N: Tensor, keys_N: Tensor) -> Tensor:
    """Returns each key's `Found` of csrc/common/shard_list.h, in the shard at its place."""
    found_N3 = empty((len(keys_N), 3), torch.int64, device := device_of(shards))
    keys = address(places_N), address(keys_N), len(keys_N)
    run(device, native.find_in_shards, shards, *keys, address(found_N3))
    return found_N3


def read(
    shards: list[ShardView],
    counts: list[int],
    keys_N: Tensor,
    weights: Sequence[Tensor],
    states: Sequence[Tensor | None],
) -> None:
    """Fills in each shard's float32 rows and state: the stored ones, or those of a new key."""
    arrays = address(keys_N), _addresses(weights), _addresses(states)
    run(device_of(shards), native.read_records, shards, counts, *arrays)


def write(
    shards: list[ShardView],
    counts: list[int],
    inserts: list[int],
    keys_N: Tensor,
    weights: Sequence[Tensor],
    states: Sequence[Tensor | None],
    scores_N: Tensor,
    times: list[int],
) -> None:
    """Stores distinct keys, of which each shard lacks `inserts`. `times` seed the rounding."""
    arrays = address(keys_N), _addresses(weights), _addresses(states), address(scores_N)
    run(device_of(shards), native.write_records, shards, counts, inserts, *arrays, times)


def erase(shards: list[ShardView], counts: list[int], keys_N: Tensor) -> None:
    """Erases distinct keys that the shards have."""
    run(device_of(shards), native.erase_from_shards, shards, counts, address(keys_N))


def forget_rows(sets: list[SetView]) -> None:
    run(device_of(sets), native.forget_rows, sets)


def _addresses(tensors: Sequence[Tensor | None]) -> "list[native.Address]":
    return [NULL if tensor is None else address(tensor) for tensor in tensors]
