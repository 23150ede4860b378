"""Sweeps the length of bags, and compares pooling on the owner with fetching rows.

The two take turns on the same ids. A step's time is the CPU time of all ranks together, so that
other work on the machine matters little. The constant of `pooling="auto"` comes from this table.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import megatron_dynemb as de
from megatron_dynemb.cli.ranks import run_on_ranks
from megatron_dynemb.config import Sharding
from tools.bench.traffic_model import print_table, zipf
from tools.bench.workloads import keys_of

PLACEMENTS: dict[str, Sharding] = {"row-wise": de.RowWise(), "table-wise": de.TableWise()}


class Sweep(NamedTuple):
    ids: int = 32_768
    """Of a rank, in a microbatch. Longer bags are fewer."""
    microbatches: int = 4
    rows: int = 2_000_000
    """Ids follow Zipf's law over this many."""
    dim: int = 64
    repeats: int = 9


class Ratios(NamedTuple):
    """Pooling on the owner over fetching rows, for all ranks together."""

    time: float
    """The median of the repeats."""
    bytes_sent: float


class _Way:
    """A table that pools in one way, and its optimizer."""

    def __init__(self, pooling: Any, sharding: Sharding, dim: int) -> None:
        exchange = de.Exchange(pooling=pooling)
        self.table = de.Table("t", dim, optimizer=de.SGD(), sharding=sharding, exchange=exchange)
        self._bag = de.EmbeddingBag(self.table, mode="sum")
        self._optimizer = de.EmbeddingOptimizer(self._bag)

    def step(self, keys_MBL: Tensor) -> float:
        """Trains for a step, and returns this rank's CPU seconds. Collective."""
        upstream = torch.ones(keys_MBL.shape[1], self.table.dim)
        dist.barrier()
        start = time.process_time()
        for keys in keys_MBL:
            self._bag(keys).backward(upstream)
        self._optimizer.step()
        return time.process_time() - start


def compare(sweep: Sweep, sharding: Sharding, length: int) -> Ratios:
    """Trains a table in each way. A first step, which is not timed, stores the keys. Collective."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    shape = sweep.microbatches, max(sweep.ids // length, 1), length
    draws = torch.rand(shape, dtype=torch.float64, generator=generator)
    keys_MBL = keys_of(torch.searchsorted(zipf(sweep.rows).cumsum(0)[:-1], draws))
    ways = [_Way(pooling, sharding, sweep.dim) for pooling in ("owner", "rows")]
    seconds = [[way.step(keys_MBL) for way in ways] for _ in range(1 + sweep.repeats)]
    sent = [way.table.stats(local=True).bytes_sent for way in ways]
    totals = torch.tensor([*seconds[1:], sent], dtype=torch.float64)
    dist.all_reduce(totals)
    *times, bytes_sent = (totals[:, 0] / totals[:, 1]).tolist()
    return Ratios(statistics.median(times), bytes_sent)


def _report(sweep: Sweep, lengths: Sequence[int]) -> None:
    torch.set_num_threads(1)
    lines = []
    for length in lengths:
        ratios = [compare(sweep, sharding, length) for sharding in PLACEMENTS.values()]
        lines.append([str(length), *(f"{ratio:.2f}" for pair in ratios for ratio in pair)])
    if dist.get_rank() == 0:
        print(f"Owner / rows on {dist.get_world_size()} ranks, for {sweep}.\n")
        heads = (f"{name}, {what}" for name in PLACEMENTS for what in ("time", "bytes"))
        print_table(["Ids in a bag", *heads], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2, 4, 8, 16, 32, 64, 128])
    for name, default in Sweep._field_defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sweep = Sweep(*(getattr(options, name) for name in Sweep._fields))
    if options.ranks < 2 or min(*sweep, *options.lengths) < 1:
        parser.error("--ranks must be at least 2, and all other numbers at least 1")
    run_on_ranks(functools.partial(_report, sweep, options.lengths), ranks=options.ranks)


if __name__ == "__main__":
    main()
