"""The GPU benchmark's record as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from tools.bench.gpu.contest import COPIES, FBGEMM, NOT_FULL, OURS

Result = dict[str, Any]
"""Of one mode under one rule."""


def markdown(record: dict[str, Any]) -> str:
    done = [result for result in record["results"] if "sides" in result]
    speeds = ["Mode", "Rule", "Rows a table", "ms", "Against", "Our speed over its", "Target"]
    phases = ["Mode", "Rule", "Phase", "ms", "Copying its bytes, ms", "Launches", "Waits"]
    sections = [
        f"On {record['device']}, the median of {record['steps']} steps",
        _table(speeds, (row for result in done for row in _speeds(result))),
        _table(phases, (row for result in done for row in _phases(result))),
        "\n".join(dict.fromkeys(note for result in record["results"] for note in _notes(result))),
    ]
    return "\n\n".join(sections)


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _speeds(result: Result) -> list[list[str]]:
    ms, rivals = result["sides"][OURS]["ms"], []
    if published := result["published_ms"]:
        speed = published / ms
        name = f"DynamicEmb's published {published:.3g} ms"
        rivals.append([name, f"{speed:.2f}", _verdict(speed, result["target"])])
    for name, side in result["sides"].items():
        if name not in (OURS, COPIES):
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(side["over_ours"], *side["quartiles"])
            verdict = _verdict(side["over_ours"], result["target"]) if name == NOT_FULL else ""
            rivals.append([name + ", updating in backward" * (name == FBGEMM), ratio, verdict])
    own = [result["meaning"], result["rule"], f"{result['rows']:,}", f"{ms:.2f}"]
    return [own + rival for rival in rivals or [["", "", ""]]]


def _verdict(speed: float, target: float | None) -> str:
    if target is None:
        return ""
    return f"{target:.2f}: " + ("met" if speed >= target else f"missed by {1 - speed / target:.0%}")


def _phases(result: Result) -> list[list[object]]:
    copies, counts = result["sides"][COPIES]["phases_ms"], result.get("counts", {})
    return [
        [result["mode"], result["rule"], phase, f"{ms:.2f}", f"{copies[phase]:.2f}"]
        + [counts.get(phase, {}).get(name, "") for name in ("launches", "waits")]
        for phase, ms in result["sides"][OURS]["phases_ms"].items()
    ]


def _notes(result: Result) -> list[str]:
    where = f"{result['mode']} with {result['rule']}"
    if "error" in result:
        return [f"{where} FAILED: {result['error']}"]
    if not result["rows_match"]:
        return [f"{where}: rows DIFFER from the oracle, by {result['row_error']:.0e}"]
    return result["notes"]
