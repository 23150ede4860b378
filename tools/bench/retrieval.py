"""Prints the table of docs/retrieval.md: `dynemb train --data FILE` on public logs.

    python -m tools.bench.retrieval FOLDER

That page says which files go in the folder. Sets whose file is not there are left out. The
groceries come with the `recipes` extra.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from megatron_dynemb.recipes import complete_journey
from megatron_dynemb.recipes.hstu.evaluation.comparison import MODEL, WITHOUT_PRIOR
from tools.bench.traffic_model import print_table

COLUMNS = ["user_id", "item_id", "timestamp"]


def _histories(path: Path) -> pa.Table:
    """A line has a user and then that user's items, in order. Places stand for times."""
    lines = [line.split() for line in path.read_text().splitlines() if line.strip()]
    events = [(user, item, t) for user, *items in lines for t, item in enumerate(items, 1)]
    return pa.table([*zip(*events, strict=True)], COLUMNS)


def _pairs(path: Path) -> pa.Table:
    """A line has a user and an item, in order."""
    words = path.read_text().split()
    places: dict[str, int] = {}
    times = []
    for user in words[::2]:
        places[user] = places.get(user, 0) + 1
        times.append(places[user])
    return pa.table([words[::2], words[1::2], times], COLUMNS)


def _recbole(path: Path) -> pa.Table:
    table = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter="\t"))
    return table.select([0, 1, 3]).rename_columns(COLUMNS)


def _groceries(path: Path) -> pa.Table:
    columns = ["household_id", "product_id", "transaction_timestamp"]
    return pq.read_table(path, columns=columns).rename_columns(COLUMNS)


class Log(NamedTuple):
    file: str | None
    read: Callable[[Path], pa.Table]
    task: str = "leave-one-out"


LOGS = {
    "beauty": Log("Beauty.txt", _histories),
    "toys": Log("Toys_and_Games.txt", _histories),
    "ml-1m": Log("ml-1m.txt", _pairs),
    "ml-100k": Log("ml-100k.inter", _recbole),
    "groceries": Log(None, _groceries, "next-basket"),
}


def train(name: str, source: Path, out: Path, flags: list[str]) -> list[str]:
    """Trains on one log, and returns its line of the table."""
    data, run, log = out / f"{name}.csv", out / name, LOGS[name]
    if run.exists():
        raise SystemExit(f"{run} exists, and resuming it would spoil the time: remove it")
    pyarrow.csv.write_csv(log.read(source), data)
    command = [
        sys.executable,
        "-m",
        "megatron_dynemb.cli",
        "train",
        f"--data={data}",
        f"--out={run}",
    ]
    start = time.monotonic()
    subprocess.run([*command, f"--task={log.task}", *flags], check=True, stdout=sys.stderr)
    minutes = (time.monotonic() - start) / 60
    result = json.loads((run / "metrics.json").read_text())["result"]
    scores, errors = result["scores"], result["errors"]

    def cell(who: str, metric: str = "hit@10") -> str:
        return f"{scores[who][metric]:.4f} ± {errors[who][metric]:.4f}" if who in scores else ""

    baselines = [each for each in scores if each not in (MODEL, WITHOUT_PRIOR)]
    best = max(baselines, key=lambda each: scores[each]["hit@10"])
    hits = cell(MODEL), cell(WITHOUT_PRIOR), f"{cell(best)}, {best}"
    return [name, *hits, cell(MODEL, "ndcg@10"), cell(best, "ndcg@10"), f"{minutes:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Trains on public logs. Other flags go to dynemb train.", allow_abbrev=False
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=LOGS, default=[*LOGS])
    parser.add_argument("--out", type=Path, default=Path("runs/retrieval"))
    arguments, flags = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    lines = []
    for name in arguments.only:
        file = LOGS[name].file
        source = arguments.folder / file if file else complete_journey.path_of("transactions")
        if source.exists():
            lines.append(train(name, source, arguments.out, flags))
        else:
            print(f"{source} is not there, so {name} is left out", file=sys.stderr)
    titles = ["Data", "hit@10", "Without the prior", "Strongest baseline", "NDCG@10", "Its NDCG@10"]
    print_table([*titles, "Minutes"], lines)


if __name__ == "__main__":
    main()
