"""Prints the tables of docs/daily.md: the groceries fed week by week, beside training afresh.

python -m tools.bench.daily
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from megatron_dynemb.recipes import Recommender, complete_journey
from tools.bench.traffic_model import print_table

READING = [
    f"--items={complete_journey.path_of('products')}",
    "--basket-column=basket_id",
    "--category-column=product_category",
    "--name-column=product_type",
]
_REQUESTS = 200


def weeks(first: int, last: int, folder: Path) -> Path:
    """Writes the purchases of these weeks."""
    purchases = pq.read_table(complete_journey.path_of("transactions"))
    purchases = purchases.filter((pc.field("week") >= first) & (pc.field("week") <= last))
    columns = ["household_id", "product_id", "transaction_timestamp", "basket_id"]
    pq.write_table(purchases.select(columns), path := folder / f"weeks-{first}-{last}.parquet")
    return path


def dynemb(*arguments: object) -> tuple[str, float]:
    """Returns what the command prints, and its seconds."""
    command, start = [sys.executable, "-m", "megatron_dynemb.cli"], time.monotonic()
    done = subprocess.run([*command, *map(str, arguments)], check=True, stdout=subprocess.PIPE)
    return done.stdout.decode(), time.monotonic() - start


def line_of(name: str, run: Path, seconds: float | None, next_week: Path) -> list[str]:
    result = json.loads(dynemb("evaluate", run, "--data", next_week, "--json")[0])
    scores, errors = result["scores"], result["errors"]
    best = max((n for n in scores if not n.startswith("HSTU")), key=lambda n: scores[n]["hit@10"])
    cells = [f"{scores['HSTU'][m]:.4f} ± {errors['HSTU'][m]:.4f}" for m in ("hit@10", "ndcg@10")]
    took = "" if seconds is None else f"{seconds:.0f}"
    return [name, took, *cells, f"{scores[best]['hit@10']:.4f}"]


def serving(first: Path, updates: list[Path]) -> list[list[str]]:
    def seconds_of(action: Callable[..., Any], *arguments: object) -> float:
        start = time.perf_counter()
        action(*arguments)
        return time.perf_counter() - start

    recommender = Recommender(first)
    deltas = [seconds_of(recommender.apply_delta, run) for run in updates]
    users = recommender.users()
    times = [seconds_of(recommender.recommend, [user]) for user in users[:_REQUESTS]]
    percentiles = statistics.quantiles(times, n=100)
    return [
        ["One request", f"{1e3 * percentiles[49]:.1f} ms, and {1e3 * percentiles[98]:.1f} at p99"],
        ["Lists a second", f"{len(users) / seconds_of(recommender.recommend, users):,.0f}"],
        ["Applying a delta", f"{statistics.fmean(deltas):.2f} s"],
        ["Loading the run", f"{seconds_of(Recommender, updates[-1]):.2f} s"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/daily"))
    parser.add_argument("--first", type=int, default=47, help="the last week of the first run")
    parser.add_argument("--last", type=int, default=50, help="the week of the last update")
    arguments = parser.parse_args()
    out, first, last = arguments.out, arguments.first, arguments.last
    if out.exists():
        raise SystemExit(f"{out} exists, and resuming its runs would spoil the times: remove it")
    out.mkdir(parents=True)

    def afresh(week: int, run: Path) -> float:
        flags = "--data", weeks(1, week, out), *READING, "--holdout=none", "--out", run
        return dynemb("train", *flags)[1]

    runs, next_week = (
        [out / f"week-{w}" for w in range(first, last + 1)],
        weeks(last + 1, last + 1, out),
    )
    afresh(first, runs[0])
    times = [
        dynemb("train", "--init-from", earlier, "--data", weeks(week, week, out), "--out", run)[1]
        for week, earlier, run in zip(range(first + 1, last + 1), runs, runs[1:], strict=False)
    ]
    lines = [
        line_of(f"Afresh, to week {last}", out / "afresh", afresh(last, out / "afresh"), next_week),
        line_of(f"{len(times)} weekly updates", runs[-1], statistics.fmean(times), next_week),
        line_of(f"No update since week {first}", runs[0], None, next_week),
    ]
    print_table(["", "Seconds", "hit@10", "NDCG@10", "The strongest baseline's hit@10"], lines)
    print_table(["Serving", ""], serving(runs[0], runs[1:]))


if __name__ == "__main__":
    main()
