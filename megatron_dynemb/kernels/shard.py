"""Kernels that reach one shard by key."""

import torch
from torch import Tensor

from megatron_dynemb.config.initializers import Curve
from megatron_dynemb.kernels.library import PagesView, ShardView, address, native, run

BUCKET_LANES = native.BUCKET_LANES
BUCKET_BYTES = native.BUCKET_BYTES


def new_view(
    name: str,
    device: torch.device,
    dim: int,
    dtype: torch.dtype,
    seed: int,
    curve: Curve,
) -> ShardView:
    view = ShardView()
    view.name, view.device = name, device
    view.dim, view.dtype = dim, native.Dtype[str(dtype).removeprefix("torch.")]
    view.init = native.Init(seed, *curve)
    return view


def set_ranks(shard: ShardView, rank: int, first: int, count: int, by_columns: bool) -> None:
    shard.shard_ranks = native.ShardRanks(rank, first, count, by_columns)


def advise_huge_pages(memory: Tensor) -> None:
    native.advise_huge_pages(address(memory), memory.nbytes)


def owners(keys_N: Tensor, world: int) -> Tensor:
    """The rank that owns each key."""
    ranks_N = torch.empty_like(keys_N)
    run(keys_N.device, native.owners, address(keys_N), len(keys_N), world, address(ranks_N))
    return ranks_N


def find(shard: ShardView, keys_N: Tensor) -> Tensor:
    """Each key's row number, or -1."""
    rows_N = torch.empty_like(keys_N)
    run(shard.device, native.find, shard, address(keys_N), len(keys_N), address(rows_N))
    return rows_N


def reindex(shard: ShardView) -> None:
    run(shard.device, native.reindex, shard)


def insert(shard: ShardView, keys_N: Tensor) -> Tensor:
    """Each key's row number. The weights of new rows are left for the caller to fill."""
    rows_N = torch.empty_like(keys_N)
    run(shard.device, native.insert, shard, address(keys_N), len(keys_N), address(rows_N))
    return rows_N


def erase(shard: ShardView, keys_N: Tensor) -> None:
    run(shard.device, native.erase, shard, address(keys_N), len(keys_N))


def gather(pages: PagesView, rows_N: Tensor, out: Tensor) -> None:
    run(out.device, native.gather, pages, address(rows_N), len(rows_N), address(out))


def scatter(pages: PagesView, rows_N: Tensor, values: Tensor) -> None:
    run(values.device, native.scatter, pages, address(rows_N), len(rows_N), address(values))


def set_scores(shard: ShardView, rows_N: Tensor, scores_N: Tensor) -> None:
    run(shard.device, native.set_scores, shard, address(rows_N), address(scores_N), len(rows_N))
