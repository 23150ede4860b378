"""Runs one contest on this rank: the sides take turns, step by step, and our rows are checked."""

import gc
import time
from collections import defaultdict
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from tools.bench import oracle
from tools.bench.contests import OURS, Contest
from tools.bench.oracle import Feed
from tools.bench.sides import Ours, Phases, Side
from tools.bench.workloads import Sampler, Workload, keys_of

WARM_UP_STEPS = 3
# Huge pages and no page faults, for every side. Our large tables would otherwise have that alone.
MEMORY_SETTINGS = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


class WrongRows(Exception):
    pass


@dataclass(kw_only=True)
class Outcome:
    seconds: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    """By side, step and phase, on the rank whose step took longest."""
    traffic: list[float] = field(default_factory=list)
    """By step: what we sent, as a share of one row each way for each id of another rank."""
    row_error: float = 0.0


def run(contest: Contest, steps: int) -> Outcome:
    """Collective over all ranks."""
    torch.set_num_threads(contest.threads)
    rank, turns = dist.get_rank() if contest.ranks > 1 else 0, range(WARM_UP_STEPS + steps)
    workloads = {entrant.workload for entrant in contest.entrants.values()}
    feeds = {w: [_feed(w, r, len(turns)) for r in range(contest.ranks)] for w in workloads}
    mine = {name: feeds[entrant.workload][rank] for name, entrant in contest.entrants.items()}
    sides = {
        name: make(workload, [gradient.clone() for gradient in mine[name].upstream])
        for name, (make, workload) in contest.entrants.items()
    }
    ours, outcome = sides[OURS], Outcome(seconds={name: [] for name in sides})
    assert isinstance(ours, Ours)
    checks = [_RowCheck(sides[n], feeds[contest.ours.workload]) for n in (OURS, *contest.settings)]
    gc.freeze()  # or each full collection, on any side's turn, would walk the inputs of all steps
    for turn in turns:
        sent = ours.bytes_sent()
        for name, side in sides.items():
            laps = _time(side.prepare(mine[name].steps[turn]), contest.ranks)
            if turn >= WARM_UP_STEPS:
                outcome.seconds[name].append(laps)
        if turn >= WARM_UP_STEPS and contest.ranks > 1:
            ids = sum(len(f.rows) for microbatch in mine[OURS].steps[turn] for f in microbatch)
            totals = torch.tensor([ours.bytes_sent() - sent, ids])
            dist.all_reduce(totals)
            remote_ids = int(totals[1]) * (1 - 1 / contest.ranks)
            outcome.traffic.append(int(totals[0]) / (remote_ids * 2 * 4 * ours.tables[0].dim))
    gc.unfreeze()
    outcome.row_error = float(torch.tensor([check.error() for check in checks]).max())  # or NaN
    if not outcome.row_error <= oracle.TOLERANCE:
        problem = f"one of our rows is off the oracle's by {outcome.row_error:.1e} of its size"
        raise WrongRows(f"{contest.title}: {problem}")
    return outcome


def _feed(workload: Workload, rank: int, steps: int) -> Feed:
    sampler = Sampler(workload, rank)
    upstream = sampler.upstream_gradients()
    return Feed([sampler.step() for _ in range(steps)], upstream)


def _time(phases: Phases, ranks: int) -> dict[str, float]:
    laps: dict[str, float] = defaultdict(float)
    if ranks > 1:
        dist.barrier()
    last = time.perf_counter()
    for phase in phases:
        now = time.perf_counter()
        laps[phase] += now - last
        last = now
    everyones = [dict(laps)] * ranks
    if ranks > 1:
        dist.all_gather_object(everyones, dict(laps))
    return max(everyones, key=lambda each: sum(each.values()))


class _RowCheck:
    """Made before training, to note the initial values. Collective, like `error`."""

    def __init__(self, ours: Side, feeds: list[Feed]) -> None:
        assert isinstance(ours, Ours)
        self._ours, self._feeds = ours, feeds
        self._watched = [oracle.watched_rows(feeds, t) for t in range(len(ours.tables))]
        self._first = self._read()

    def _read(self) -> list[torch.Tensor]:
        pairs = zip(self._ours.tables, self._watched, strict=True)
        return [table.read(keys_of(rows)) for table, rows in pairs]

    def error(self) -> float:
        expected = [
            oracle.train(self._feeds, t, self._watched[t], first, self._ours.rule)
            for t, first in enumerate(self._first)
        ]
        return oracle.largest_error(torch.cat(self._read()), torch.cat(expected))
