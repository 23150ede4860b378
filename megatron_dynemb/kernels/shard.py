"""Kernels that reach one shard by key."""

from typing import Any

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import ShardView, empty, native, run

BUCKET_LANES: int = native.BUCKET_LANES
BUCKET_BYTES: int = native.BUCKET_BYTES


def new_view(
    name: str,
    device: torch.device,
    dim: int,
    dtype: torch.dtype,
    seed: int,
    curve: tuple[float, ...],
) -> ShardView:
    view = ShardView()
    view.name, view.device = name, device
    view.dim, view.dtype = dim, native.Dtype[str(dtype).removeprefix("torch.")]
    view.init = native.Init(seed, *curve)
    return view


def set_spread(shard: ShardView, rank: int, first: int, count: int, by_columns: bool) -> None:
    shard.spread = native.Spread(rank, first, count, by_columns)


def advise_huge_pages(memory: Tensor) -> None:
    native.advise_huge_pages(memory.data_ptr(), memory.nbytes)


def owners(keys_N: Tensor, world: int) -> Tensor:
    """The rank that owns each key."""
    ranks_N = torch.empty_like(keys_N)
    run(keys_N.device, "owners", keys_N.data_ptr(), len(keys_N), world, ranks_N.data_ptr())
    return ranks_N


def find(shard: ShardView, keys_N: Tensor) -> Tensor:
    """Each key's row number, or -1."""
    rows_N = torch.empty_like(keys_N)
    run(shard.device, "find", shard, keys_N.data_ptr(), len(keys_N), rows_N.data_ptr())
    return rows_N


def reindex(shard: ShardView) -> None:
    run(shard.device, "reindex", shard)


def insert(shard: ShardView, keys_N: Tensor) -> Tensor:
    """Each key's row number. The weights of new rows are left for the caller to fill."""
    rows_N = torch.empty_like(keys_N)
    run(shard.device, "insert", shard, keys_N.data_ptr(), len(keys_N), rows_N.data_ptr())
    return rows_N


def erase(shard: ShardView, keys_N: Tensor) -> None:
    run(shard.device, "erase", shard, keys_N.data_ptr(), len(keys_N))


def swap(shard: ShardView, rows_N: Tensor, others_N: Tensor) -> None:
    """Pairs of rows change places. No row may be named twice."""
    run(shard.device, "swap_rows", shard, rows_N.data_ptr(), others_N.data_ptr(), len(rows_N))


def gather(pages: Any, rows_N: Tensor, out: Tensor) -> None:
    run(out.device, "gather", pages, rows_N.data_ptr(), len(rows_N), out.data_ptr())


def scatter(pages: Any, rows_N: Tensor, values: Tensor) -> None:
    run(values.device, "scatter", pages, rows_N.data_ptr(), len(rows_N), values.data_ptr())


def round_averages(shard: ShardView, keys_N: Tensor, time: int, rows_ND: Tensor) -> None:
    """Rounds float32 rows in place to the shard's 16-bit type, with noise that `time` seeds."""
    keys, rows = keys_N.data_ptr(), rows_ND.data_ptr()
    run(shard.device, "round_averages", shard, keys, len(keys_N), time, rows)


def set_scores(shard: ShardView, rows_N: Tensor, scores_N: Tensor) -> None:
    run(shard.device, "set_scores", shard, rows_N.data_ptr(), scores_N.data_ptr(), len(rows_N))


def pop_lowest(shard: ShardView, count: int, highest_score: int) -> Tensor:
    """Up to `count` pairs of (score, key), ascending. Erase each of them, or put it back."""
    pairs_N2 = empty((count, 2), torch.int64, shard.device)
    popped = run(shard.device, "pop_lowest", shard, count, highest_score, pairs_N2.data_ptr())
    return pairs_N2[:popped]


def put_back(shard: ShardView, pairs_N2: Tensor) -> None:
    run(shard.device, "put_back", shard, pairs_N2.data_ptr(), len(pairs_N2))
