"""Counts what each placement sends in a training step, on 4 ranks, beside the traffic model.

It listens at torch's dispatcher, so the counts owe nothing to `stats().bytes_sent`, with which they
are compared. Nothing is timed.
"""

import argparse
import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_dynemb as de
from megatron_dynemb.cli.ranks import run_on_ranks
from megatron_dynemb.config import Sharding
from tools.bench import traffic_model
from tools.bench.traffic_model import LOADS, Load, Traffic, megabytes, print_table
from tools.bench.workloads import MICROBATCHES, keys_of

RANKS, PER_HOST = 4, 2
PLACEMENTS: dict[str, Sharding] = {
    "row-wise": de.RowWise(),
    "table-wise": de.TableWise(),
    "table-row-wise": de.TableRowWise(ranks_per_host=PER_HOST),
    "column-wise": de.ColumnWise(),
    "replicated": de.Replicated(),
    "exact 2D": de.RowWise(group_size=2),
    "averaged 2D": de.RowWise(group_size=2, sync=de.Average()),
}


class Listener(TorchDispatchMode):
    """Adds up what this rank hands to collectives for other ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes_to = [0.0] * dist.get_world_size()
        self.collectives = self.handshakes = self.handshake_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.c10d.alltoall_base_.default:
            self._all_to_all(args[1], _ranks_of(args[2]), args[4])
        elif op is torch.ops.c10d.allreduce_.default:
            self._all_reduce(args[0], _ranks_of(args[1]))
        elif op.namespace == "c10d":
            raise NotImplementedError(f"the bytes of {op} would go uncounted")
        self.collectives += op.namespace == "c10d"
        return op(*args, **(kwargs or {}))

    def _all_to_all(self, message: Tensor, ranks: list[int], splits: list[int]) -> None:
        if not splits:  # only a handshake has one size for all ranks
            self.handshakes += len(ranks) - 1
            self.handshake_bytes += message.nbytes // len(ranks) * (len(ranks) - 1)
            return
        for rank, piece in zip(ranks, message.split(splits), strict=True):
            self.bytes_to[rank] += piece.nbytes * (rank != dist.get_rank())

    def _all_reduce(self, tensors: list[Tensor], ranks: list[int]) -> None:
        """The dispatcher sees the tensors and not the algorithm, so this assumes a ring."""
        following = ranks[(ranks.index(dist.get_rank()) + 1) % len(ranks)]
        self.bytes_to[following] += 2 * sum(t.nbytes for t in tensors) * (1 - 1 / len(ranks))


def _ranks_of(group: Any) -> list[int]:
    return dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))


@functools.cache
def batch_of(load: Load, number: int) -> Tensor:
    """One rank's keys of one step, by microbatch and bag."""
    shape = torch.Size((load.microbatches, load.bags, load.length))
    if load.rows is None:
        return keys_of(torch.arange(shape.numel()) + number * shape.numel()).view(shape)
    generator, cdf = torch.Generator().manual_seed(number), traffic_model.zipf(load.rows).cumsum(0)
    bags: list[set[int]] = [set() for _ in range(load.microbatches * load.bags)]
    for bag in bags:
        while missing := load.length - len(bag):
            draws = torch.rand(missing, dtype=torch.float64, generator=generator)
            bag.update(torch.searchsorted(cdf[:-1], draws).tolist())
    return keys_of(torch.tensor([sorted(bag) for bag in bags])).view(shape)


@dataclass(frozen=True)
class Measurement:
    counted: Traffic
    predicted: Traffic
    reported: float
    """By `stats().bytes_sent`. Like the next, for a step and summed over the ranks."""
    handshake_bytes: float

    def error(self, field: str) -> float:
        counted, predicted = getattr(self.counted, field), getattr(self.predicted, field)
        return (predicted - counted) / max(counted, 1)


def measure(load: Load, sharding: Sharding, pooled: bool) -> Measurement:
    """Trains a new table for a step, or up to its first sync. Collective."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    exchange = de.Exchange(pooling="owner" if pooled else "rows", shared_memory=False)
    table = de.Table("t", load.dim, optimizer=de.Adagrad(), sharding=sharding, exchange=exchange)
    module = de.Embedding(table) if load.length == 1 else de.EmbeddingBag(table, mode="sum")
    optimizer = de.EmbeddingOptimizer(module)
    steps = sharding.sync.every if sharding.sync else 1
    batches = [batch_of(load, step * ranks + rank) for step in range(steps)]
    with Listener() as heard:
        for batch in batches:
            for keys in batch:
                module(keys).sum().backward()
            optimizer.step()
    away = sum(n for to, n in enumerate(heard.bytes_to) if to // PER_HOST != rank // PER_HOST)
    mine = [sum(heard.bytes_to), away, heard.collectives, heard.handshakes]
    mine += [table.stats(local=True).bytes_sent, heard.handshake_bytes]
    everyones: list[Any] = [None] * ranks
    dist.all_gather_object(everyones, [count / steps for count in mine])
    sent, crossing, collectives, handshakes, reported, shaken = zip(*everyones, strict=True)
    return Measurement(
        Traffic(sum(sent), max(sent), sum(crossing), max(collectives), max(handshakes)),
        traffic_model.predict(load, sharding, pooled=pooled, ranks=ranks, per_host=PER_HOST),
        sum(reported),
        sum(shaken),
    )


Results = dict[tuple[str, str, bool], Measurement]  # by ids, placement, and pooling on the owner


def _print_counts(results: Results) -> None:
    lines = []
    for (ids, name, pooled), result in results.items():
        cells = [ids, name, "owner" if pooled else "rows"]
        for field in ("total", "busiest", "between_hosts"):
            counted = megabytes(getattr(result.counted, field))
            predicted = megabytes(getattr(result.predicted, field))
            cells.append(f"{counted} ({predicted}, {result.error(field):+.1%})")
        lines.append([*cells, f"{result.counted.collectives:g} ({result.predicted.collectives:g})"])
    print("Sent to other ranks in a step, without handshakes. In brackets: the model, its error.\n")
    heads = "All ranks, MB", "Busiest rank, MB", "Between hosts, MB", "Collectives"
    print_table(["Ids", "Placement", "Path", *heads], lines)


def _print_pooling(results: Results) -> None:
    lines = []
    for (ids, name, pooled), owner in results.items():
        if pooled:
            rows = results[ids, name, False]
            sizes = [each.counted.total + each.handshake_bytes for each in (owner, rows)]
            ratio = sizes[0] / sizes[1]
            lines.append([ids, name, f"{ratio:.3f}", "yes" if ratio <= 1 / 4 else "no"])
    if lines:
        print_table(["Ids", "Placement", "Owner / rows, with handshakes", "At most 1/4"], lines)


def _print_checks(results: Results) -> None:
    gaps = {case: each.counted.total - each.reported for case, each in results.items()}
    print(f"Handshakes add at most {max(r.handshake_bytes for r in results.values()):,.0f} bytes.")
    print(
        f"Without them, stats().bytes_sent is off by at most {max(map(abs, gaps.values())):,.0f}."
    )
    beyond = [case for case, gap in gaps.items() if abs(gap) > results[case].handshake_bytes]
    print(f"Cases where that is more than their handshakes: {beyond or 'none'}.")


def _report(loads: dict[str, Load], placements: list[str]) -> None:
    results = {
        (ids, name, pooled): measure(load, PLACEMENTS[name], pooled)
        for ids, load in loads.items()
        for name in placements
        for pooled in traffic_model.ways_to_pool(load, PLACEMENTS[name])
    }
    if dist.get_rank() == 0:
        print(f"{RANKS} ranks, counted as {PER_HOST} to a host; {MICROBATCHES} microbatches.\n")
        for ids, load in loads.items():
            keys = batch_of(load, 0)
            print(
                f"- {ids}: {load}; rank 0 has {keys.numel():,} ids, {len(keys.unique()):,} distinct"
            )
        print()
        _print_counts(results)
        _print_pooling(results)
        _print_checks(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--placements", nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS))
    parser.add_argument("--bags", type=int, help="bags, or single ids, in a microbatch")
    parser.add_argument("--dim", type=int, help="the width of a row")
    options = parser.parse_args()
    changes = {name: n for name in ("bags", "dim") if (n := getattr(options, name)) is not None}
    if any(n < 1 for n in changes.values()):
        parser.error("--bags and --dim must be at least 1")
    loads = {ids: replace(LOADS[ids], **changes) for ids in options.ids}
    run_on_ranks(functools.partial(_report, loads, options.placements), ranks=RANKS)


if __name__ == "__main__":
    main()
