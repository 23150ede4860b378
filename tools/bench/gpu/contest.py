"""One mode under one update rule: all sides take turns on the same ids."""

import operator
import statistics
from typing import Any

import torch
from torch import Tensor

import megatron_dynemb as de
from tools.bench import oracle
from tools.bench.gpu import meters, peers
from tools.bench.gpu.copies import Copies, share_missed
from tools.bench.gpu.modes import RULES, Mode
from tools.bench.sides import Ours, Side, Torch
from tools.bench.workloads import Feature, Sampler, Step, Workload, keys_of

WARM_UP_STEPS = 3
OURS, NOT_FULL, COPIES, TORCH, FBGEMM = "ours", "ours, not full", "copies", "torch", "FBGEMM"
_SLOWEST_KERNELS = 12


def draw(workload: Workload, steps: int, device: torch.device) -> oracle.Feed:
    sampler = Sampler(workload)
    drawn = [_moved(sampler.step(), device) for _ in range(WARM_UP_STEPS + steps)]
    return oracle.Feed(drawn, [gradient.to(device) for gradient in sampler.upstream_gradients()])


def _moved(step: Step, device: torch.device) -> Step:
    return [[Feature(*(part.to(device) for part in f)) for f in features] for features in step]


class Contest:
    """`feed` is where the peers and the oracle run: on the GPU, or under emulation on the CPU."""

    def __init__(self, mode: Mode, rule: str, feed: oracle.Feed, device: torch.device) -> None:
        self._mode, self._rule, self._feed, self._device = mode, rule, feed, device
        self._upstream = [gradient.to(device) for gradient in feed.upstream]
        used = [microbatch[0].rows for step in feed.steps for microbatch in step]
        touched = len(torch.cat(used).unique())
        self._device_rows = mode.device_rows(touched)
        options: dict[str, Any] = {}
        if mode.uses_host:
            row_bytes = 4 * mode.workload.dim * RULES[rule]
            options["storage"] = de.Storage(device_bytes=self._device_rows * row_bytes)
        if mode.evicts:
            if touched > mode.workload.rows:
                raise ValueError("trained rows would be evicted, which the oracle cannot follow")
            options |= {"capacity": mode.workload.rows, "eviction": de.LRU()}
        self._ours = self._new_tables(**options)

    def _new_tables(self, **options: Any) -> Ours:
        with self._device:
            return Ours(self._mode.workload, self._upstream, self._rule, **options)

    def time(self) -> dict[str, Any]:
        """The sides' times, and whether our rows are the oracle's afterwards."""
        expected, (others, notes) = self._expected_rows(), self._other_sides()
        sides: dict[str, Side] = {OURS: self._ours, **others}
        laps: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
        for turn, step in enumerate(self._feed.steps):
            moved = _moved(step, self._device)
            for name in list(sides)[:: 1 if turn % 2 else -1]:
                phases = sides[name].prepare(step if name in (TORCH, FBGEMM) else moved)
                laps[name].append(meters.milliseconds(phases, self._device))
        errors = [
            oracle.largest_error(table.read(keys).to(rows.device), rows)
            for table, (keys, rows) in zip(self._ours.tables, expected, strict=True)
        ]
        stats = self._ours.tables[0].stats()
        return {
            "sides": _summarise({name: steps[WARM_UP_STEPS:] for name, steps in laps.items()}),
            "row_error": max(errors),
            "rows_match": all(error <= oracle.TOLERANCE for error in errors),
            "first_table": {n: getattr(stats, n) for n in ("rows", "host_rows", "evictions")},
            "notes": notes,
        }

    def count(self) -> dict[str, Any]:
        """For each phase of one step: its launches, its waits and its slowest kernels."""
        *warm_up, step = (_moved(s, self._device) for s in self._feed.steps[: WARM_UP_STEPS + 1])
        for each in warm_up:
            meters.milliseconds(self._ours.prepare(each), self._device)
        return {
            phase: {
                "launches": found.launches,
                "waits": found.waits,
                "kernel_us": dict(found.kernel_us.most_common(_SLOWEST_KERNELS)),
            }
            for phase, found in meters.activities(self._ours.prepare(step), self._device).items()
        }

    def _expected_rows(self) -> list[tuple[Tensor, Tensor]]:
        feeds, expected = [self._feed], []
        with (home := self._feed.upstream[0].device):
            for index, table in enumerate(self._ours.tables):
                watched = oracle.watched_rows(feeds, index)
                first = table.read(keys_of(watched)).to(home)
                rows = oracle.train(feeds, index, watched, first, self._rule)
                expected.append((keys_of(watched), rows))
        return expected

    def _other_sides(self) -> tuple[dict[str, Side], list[str]]:
        """Static tables take part where they can: with all rows on the GPU, and no new key."""
        mode, (steps, upstream) = self._mode, self._feed
        missed = share_missed(steps, self._device_rows) if mode.uses_host else 0
        copies = Copies(mode.workload, self._upstream, steps[-1], RULES[self._rule] - 1, missed)
        if mode.uses_host:
            return {COPIES: copies}, []
        if mode.evicts:
            return {COPIES: copies, NOT_FULL: self._new_tables()}, []
        sides: dict[str, Side] = {COPIES: copies}
        sides[TORCH] = Torch(mode.workload, upstream, self._rule)
        try:
            fused = peers.Fbgemm(mode.workload, upstream, self._rule)
            meters.milliseconds(fused.prepare(steps[0]), self._device)
        except Exception as error:  # a build for another torch or device can raise anything
            return sides, [f"{FBGEMM} not run ({type(error).__name__}: {str(error).strip()[:200]})"]
        return {**sides, FBGEMM: fused}, []


def _summarise(laps: dict[str, list[dict[str, float]]]) -> dict[str, Any]:
    totals = {name: [sum(step.values()) for step in steps] for name, steps in laps.items()}
    return {
        name: {
            "ms": statistics.median(totals[name]),
            "phases_ms": {
                phase: statistics.median(step[phase] for step in steps) for phase in steps[0]
            },
            "over_ours": statistics.median(totals[name]) / statistics.median(totals[OURS]),
            "quartiles": statistics.quantiles(
                map(operator.truediv, totals[name], totals[OURS]), method="inclusive"
            )[::2],
        }
        for name, steps in laps.items()
    }
