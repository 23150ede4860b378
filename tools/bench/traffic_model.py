"""Predicts the bytes and collectives of a training step, and prints them for 1,024 ranks.

The formulas are for one unbounded float32 table under `de.EmbeddingOptimizer` with Adagrad and no
clipping. `tools.bench.traffic` prints them beside what real ranks send.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import megatron_dynemb as de
from megatron_dynemb.config import Sharding
from tools.bench.workloads import MICROBATCHES, ZIPF_EXPONENT

KEY, FLOAT = 8, 4
GRADIENT_HEAD = 16  # the key and its use count
BOUND = 4  # where a bag starts among the ids that an owner gets
PART_HEAD = 32  # the sizes and flags of those ids and bags, and the last bound with its padding
REPORT = 32  # what a replica says of a changed key


@dataclass(frozen=True, kw_only=True)
class Load:
    """What each rank looks up."""

    bags: int
    """In a microbatch."""
    length: int
    """Distinct ids in a bag. 1 means single ids that are not pooled."""
    rows: int | None
    """Ids follow Zipf's law over this many. With None, no id ever repeats."""
    dim: int = 64
    microbatches: int = MICROBATCHES

    def distinct(self, batches: int = 1) -> float:
        """The distinct ids expected in so many batches. A batch is one rank's step."""
        bags = batches * self.microbatches * self.bags
        if self.rows is None:
            return bags * self.length
        return _distinct(self.rows, bags * _draws_to_fill(self.rows, self.length))


@functools.cache
def zipf(rows: int) -> Tensor:
    weights = torch.arange(1, rows + 1, dtype=torch.float64) ** -ZIPF_EXPONENT
    return weights / weights.sum()


@functools.cache
def _distinct(rows: int, draws: float) -> float:
    return float(-(draws * (-zipf(rows)).log1p()).expm1().sum())


@functools.cache
def _draws_to_fill(rows: int, length: int) -> float:
    """A bag draws until it has `length` distinct ids, so it draws more often than that."""
    draws = float(length)
    while (missing := length - _distinct(rows, draws)) > 1e-3 * length:
        draws += missing
    return draws


class Traffic(NamedTuple):
    """Of one step. Bytes are those sent to other ranks, without handshakes."""

    total: float
    busiest: float
    between_hosts: float
    collectives: float
    """That a rank takes part in, handshakes included."""
    handshakes: float
    """The messages that a rank sends in them, one to every other rank of the group."""


class _Part(NamedTuple):
    """The traffic inside one kind of group."""

    owner: float = 0  # bytes from each rank that holds some of the table
    other: float = 0  # and from each that does not
    crossing: float = 0  # the share of them that leaves the host
    transfers: float = 0
    handshakes: float = 0
    size: int = 1


def handshake_bytes(tables: int) -> int:
    """To each rank: a header of seven words, a spare one, and one for each table of the group."""
    return 8 * (8 + tables)


def predict(load: Load, sharding: Sharding, *, pooled: bool, ranks: int, per_host: int) -> Traffic:
    """`pooled` means on the owner."""
    group = sharding.group_size or ranks
    owners, replicas = _owners(sharding, group, per_host, load.dim), ranks // group
    by_columns = isinstance(sharding, de.ColumnWise)
    # Each owner has this share of the keys, and this many bytes of each.
    share, row = (1, FLOAT * load.dim / owners) if by_columns else (1 / owners, FLOAT * load.dim)
    parts = []
    if group > 1:
        part = _pool(load, group, owners) if pooled else _fetch(load, group, owners, share, row)
        parts.append(part._replace(crossing=_away(group, per_host), size=group))
    if replicas > 1:
        near = max(per_host // group, 1)  # replicas on one host
        away = _away(replicas, near)
        if sharding.sync is None:
            # Two replicas swap their keys. More deal them out, and send each share's sums to all.
            stages = 1 if replicas == 2 else 2
            keys = load.distinct(group)
            if stages == 2:
                keys = (keys + load.distinct(ranks)) * (replicas - 1) / replicas
            merged = keys * share * (GRADIENT_HEAD + row)
            parts.append(_Part(merged, 0, away, stages, stages + 1, replicas))
        else:
            every = sharding.sync.every
            head = (replicas - 1) * REPORT / every
            keys = head * (1 + load.distinct(group * every) * share)
            union = load.distinct(ranks * every) * share * 2 * row  # weights and Adagrad's sums
            ring = 2 * (replicas - 1) / replicas * union / every
            parts += [
                _Part(keys, head, away, 1 / every, 1 + 2 / every, replicas),
                _Part(ring, 0, (replicas > near) / near, 1 / every, 0, replicas),
                _Part(handshakes=(group > 1) / every, size=group),
            ]
    totals = [replicas * (owners * p.owner + (group - owners) * p.other) for p in parts]
    return Traffic(
        total=sum(totals),
        busiest=max(sum(p.owner for p in parts), sum(p.other for p in parts) * (owners < group)),
        between_hosts=sum(total * p.crossing for total, p in zip(totals, parts, strict=True)),
        collectives=sum(p.transfers + p.handshakes for p in parts),
        handshakes=sum(p.handshakes * (p.size - 1) for p in parts),
    )


def _owners(sharding: Sharding, group: int, per_host: int, dim: int) -> int:
    if isinstance(sharding, de.TableWise):
        return 1
    if isinstance(sharding, de.TableRowWise):
        return sharding.ranks_per_host or min(group, per_host)
    if isinstance(sharding, de.ColumnWise):
        return sharding.parts or min(group, dim)
    return group


def _away(size: int, near: int) -> float:
    """The share of a group's other ranks that are on other hosts."""
    return max(size - near, 0) / (size - 1)


def _fetch(load: Load, group: int, owners: int, share: float, row: float) -> _Part:
    keys = load.distinct() * share
    to_owner, from_owner = keys * (KEY + GRADIENT_HEAD + row), keys * row
    return _Part(
        owner=(owners - 1) * to_owner + (group - 1) * from_owner,
        other=owners * to_owner,
        transfers=2 * load.microbatches + 1,
        handshakes=load.microbatches + 2,
    )


def _pool(load: Load, group: int, owners: int) -> _Part:
    bags, row = load.microbatches * load.bags, FLOAT * load.dim
    for_each_bag = KEY * load.length / owners + BOUND + row
    to_owner = load.microbatches * PART_HEAD + bags * for_each_bag
    return _Part(
        owner=(owners - 1) * to_owner + (group - 1) * bags * row,
        other=owners * to_owner,
        transfers=2 * load.microbatches + 1,
        handshakes=load.microbatches + 3,
    )


def ways_to_pool(load: Load, sharding: Sharding) -> list[bool]:
    """Fetching rows, and pooling on the owner where that exists and can send anything."""
    can_pool = load.length > 1 and not isinstance(sharding, de.ColumnWise | de.Replicated)
    return [False, True] if can_pool else [False]


def print_table(heads: Sequence[str], lines: Iterable[Sequence[str]]) -> None:
    print("|", " | ".join(heads), "|")
    print("|---" * len(heads) + "|")
    for cells in lines:
        print("|", " | ".join(cells), "|")
    print(flush=True)


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.2f}" if count < 1e8 else f"{count / 1e6:,.0f}"


LOADS = {
    "single": Load(bags=4096, length=1, rows=2_000_000),
    "Zipf bags": Load(bags=32, length=200, rows=2_000_000),
    "unique bags": Load(bags=32, length=200, rows=None),
}


def main() -> None:
    ranks, per_host = 1024, 8
    placements: dict[str, Sharding] = {
        "row-wise": de.RowWise(),
        "table-wise": de.TableWise(),
        "table-row-wise": de.TableRowWise(),
        "column-wise, 8 parts": de.ColumnWise(parts=8),
        "replicated": de.Replicated(),
        "exact 2D, groups of 64": de.RowWise(group_size=64),
        "averaged 2D, groups of 64": de.RowWise(group_size=64, sync=de.Average()),
        "averaged 2D, groups of 64, every 16": de.RowWise(group_size=64, sync=de.Average(16)),
        "averaged 2D, groups of 8, every 16": de.RowWise(group_size=8, sync=de.Average(16)),
    }
    lines = []
    for ids in ("single", "Zipf bags"):
        for name, sharding in placements.items():
            for pooled in ways_to_pool(LOADS[ids], sharding):
                step = predict(LOADS[ids], sharding, pooled=pooled, ranks=ranks, per_host=per_host)
                shakes = step.handshakes * handshake_bytes(tables=1)
                sizes = step.total / ranks + shakes, step.busiest + shakes, shakes
                crossing = f"{step.between_hosts / step.total:.0%}"
                cells = *map(megabytes, sizes), f"{step.handshakes:,.0f}", crossing
                lines.append([ids, name, "owner" if pooled else "rows", *cells])
    print(f"A model, not a measurement: one table on {ranks:,} ranks, {per_host} to a host.\n")
    heads = "Mean rank, MB", "Busiest, MB", "Of which handshakes, MB", "Handshake messages"
    print_table(["Ids", "Placement", "Path", *heads, "Between hosts"], lines)


if __name__ == "__main__":
    main()
