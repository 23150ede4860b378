"""Kernels that reach one shard by key."""

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import ShardView, empty, native, threads

BUCKET_LANES: int = native.BUCKET_LANES
BUCKET_BYTES: int = native.BUCKET_BYTES


def new_view(dim: int, seed: int, curve: tuple[float, ...]) -> ShardView:
    view = native.Shard()
    view.dim = dim
    view.init = native.Init(seed, *curve)
    return view


def advise_huge_pages(memory: Tensor) -> None:
    native.advise_huge_pages(memory.data_ptr(), memory.nbytes)


def owners(keys_N: Tensor, world: int) -> Tensor:
    """The rank that owns each key."""
    ranks_N = empty(len(keys_N), torch.int64)
    native.owners(keys_N.data_ptr(), len(keys_N), world, ranks_N.data_ptr(), threads())
    return ranks_N


def find(shard: ShardView, keys_N: Tensor) -> Tensor:
    """Each key's row number, or -1."""
    rows_N = empty(len(keys_N), torch.int64)
    native.find(shard, keys_N.data_ptr(), len(keys_N), rows_N.data_ptr(), threads())
    return rows_N


def reindex(shard: ShardView) -> None:
    native.reindex(shard)


def write(shard: ShardView, keys_N: Tensor, rows_ND: Tensor) -> None:
    native.write(shard, keys_N.data_ptr(), len(keys_N), rows_ND.data_ptr())


def erase(shard: ShardView, keys_N: Tensor) -> None:
    native.erase(shard, keys_N.data_ptr(), len(keys_N))
