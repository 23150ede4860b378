"""Turns the contests' times into ratios, and those into Markdown."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tools.bench.contests import COPIES, OURS, Contest, Target
from tools.bench.turns import Outcome


@dataclass(frozen=True, kw_only=True)
class Ratio:
    title: str
    rival: str
    our_ms: float
    rival_ms: float
    speed: float
    """The rival's median time over ours."""
    quartiles: tuple[float, float]
    """Of the same ratio, step by step."""
    target: Target | None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.speed >= (1 / self.target.ratio if self.target.of_time else self.target.ratio)


def ratios(contest: Contest, outcome: Outcome) -> list[Ratio]:
    """Each of our settings against the fastest rival, and then our defaults against the others."""
    ms = {
        name: [1000 * sum(laps.values()) for laps in steps]
        for name, steps in outcome.seconds.items()
    }
    medians = {name: statistics.median(times) for name, times in ms.items()}
    best = min(contest.rivals, key=medians.__getitem__)
    pairs = [(ours, best) for ours in (OURS, *contest.settings)]
    pairs += [(OURS, name) for name in ms if name not in (best, OURS, COPIES, *contest.settings)]
    return [
        Ratio(
            title=contest.title if ours == OURS else f"{contest.title}, {ours}",
            rival=name,
            our_ms=medians[ours],
            rival_ms=medians[name],
            speed=medians[name] / medians[ours],
            quartiles=_quartiles([r / o for r, o in zip(ms[name], ms[ours], strict=True)]),
            target=contest.target if name == best else None,
        )
        for ours, name in pairs
    ]


def markdown(results: Sequence[tuple[Contest, Outcome]]) -> str:
    every = [ratio for result in results for ratio in ratios(*result)]
    times = ["Contest", "Against", "Ours, ms", "Theirs, ms", "Ratio (quartiles)"]
    phases = ["forward", "backward", "finalize", "update"]
    parts = [
        _table([*times, "Target", "Met"], [_cells(r) for r in every if r.target]),
        _table(times, [_cells(r) for r in every if not r.target]),
        *_traffic(results),
        _table(
            ["Phases, ms (copying)", *map(str.capitalize, phases)],
            [[c.title, *(_phase(o, p) for p in phases)] for c, o in results if COPIES in o.seconds],
        ),
        f"Largest row error: {max(outcome.row_error for _, outcome in results):.0e}",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _quartiles(values: Sequence[float]) -> tuple[float, float]:
    low, _, high = statistics.quantiles(values, method="inclusive")
    return low, high


def _cells(ratio: Ratio) -> list[str]:
    middle, (low, high), unit, bound = ratio.speed, ratio.quartiles, "as fast", "≥"
    if ratio.target and ratio.target.of_time:
        middle, low, high, unit, bound = 1 / middle, 1 / high, 1 / low, "the time", "≤"
    cells = [ratio.title, ratio.rival, f"{ratio.our_ms:.1f}", f"{ratio.rival_ms:.1f}"]
    cells.append(f"**{middle:.2f}** times {unit} ({low:.2f} to {high:.2f})")
    if ratio.target:
        cells += [f"{bound} {ratio.target.ratio:g}", "yes" if ratio.met else "**no**"]
    return cells


def _traffic(results: Sequence[tuple[Contest, Outcome]]) -> Iterator[str]:
    for contest, outcome in results:
        if contest.traffic_target is not None:
            share, (low, high) = statistics.median(outcome.traffic), _quartiles(outcome.traffic)
            yield (
                f"{contest.title}: we send **{share:.3f}** ({low:.3f} to {high:.3f}) of one row "
                f"each way for each id of another rank. The target of {contest.traffic_target:.3f} "
                f"is {'met' if share <= contest.traffic_target else '**missed**'}."
            )


def _phase(outcome: Outcome, phase: str) -> str:
    ours, copying = (
        1000 * statistics.median(laps[phase] for laps in outcome.seconds[name])
        for name in (OURS, COPIES)
    )
    return f"{ours:.1f} ({copying:.1f})"


def _table(heads: list[str], lines: list[list[str]]) -> str:
    if not lines:
        return ""
    head, *body = (f"| {' | '.join(cells)} |" for cells in [heads, *lines])
    return "\n".join([head, "|---" * len(heads) + "|", *body])
