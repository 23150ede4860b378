"""Kernels that reach one shard by key."""

import torch
from torch import Tensor

from megatron_dynemb.config.initializers import Curve
from megatron_dynemb.kernels.library import PagesView, ShardView, address, empty, native, run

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


def swap_rows(shard: ShardView, rows_N: Tensor, others_N: Tensor) -> None:
    """Pairs of rows change places. No row may be named twice."""
    run(shard.device, native.swap_rows, shard, address(rows_N), address(others_N), len(rows_N))


def gather(pages: PagesView, rows_N: Tensor, out: Tensor) -> None:
    run(out.device, native.gather, pages, address(rows_N), len(rows_N), address(out))


def scatter(pages: PagesView, rows_N: Tensor, values: Tensor) -> None:
    run(values.device, native.scatter, pages, address(rows_N), len(rows_N), address(values))


def round_averages(shard: ShardView, keys_N: Tensor, time: int, rows_ND: Tensor) -> None:
    """Rounds float32 rows in place to the shard's 16-bit type, with noise that `time` seeds."""
    keys, rows = address(keys_N), address(rows_ND)
    run(shard.device, native.round_averages, shard, keys, len(keys_N), time, rows)


def set_scores(shard: ShardView, rows_N: Tensor, scores_N: Tensor) -> None:
    run(shard.device, native.set_scores, shard, address(rows_N), address(scores_N), len(rows_N))


def pop_lowest(shard: ShardView, count: int, highest_score: int) -> Tensor:
    """Up to `count` pairs of (score, key), ascending. Erase each of them, or put it back."""
    pairs_N2 = empty((count, 2), torch.int64, shard.device)
    popped = run(shard.device, native.pop_lowest, shard, count, highest_score, address(pairs_N2))
    return pairs_N2[:popped]


def put_back(shard: ShardView, pairs_N2: Tensor) -> None:
    run(shard.device, native.put_back, shard, address(pairs_N2), len(pairs_N2))
