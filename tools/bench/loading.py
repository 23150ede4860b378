"""Measures the time and the peak memory of reading a generated log into baskets.

Each log is read in a process of its own. Memory is that whole process's highest resident set, with
torch and PyArrow loaded. Time is the CPU time of all its threads, without the imports.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.logs import read_log
from tools.bench.memory import _alone

EVENTS_A_USER, EVENTS_AN_ITEM = 15, 30
CHUNK = 500_000
KINDS = ("CSV, string ids, dates", "Parquet, string ids", "Parquet, integer ids")


def events(kind: str, total: int, start: int) -> pa.Table:
    """Users, items and times are uniform and unsorted, which is the worst case for every cache."""
    rng, count = np.random.default_rng(start), min(CHUNK, total - start)
    columns = {
        "user_id": pa.array(rng.integers(total // EVENTS_A_USER, size=count)),
        "item_id": pa.array(rng.integers(total // EVENTS_AN_ITEM, size=count)),
        "rating": pa.array(rng.integers(1, 6, size=count)),
        "timestamp": pa.array(rng.integers(16 * 10**8, 17 * 10**8, count), pa.timestamp("s")),
    }
    if "string" in kind:
        for name, width in (("user_id", 36), ("item_id", 10)):
            columns[name] = pc.utf8_lpad(columns[name].cast(pa.string()), width, "x")
    return pa.table(columns)


def write(kind: str, total: int, path: Path) -> None:
    writer = pyarrow.csv.CSVWriter if kind.startswith("CSV") else pq.ParquetWriter
    with writer(path, events(kind, total, 0).schema) as file:
        for start in range(0, total, CHUNK):
            file.write_table(events(kind, total, start))


def load(total: int, path: Path) -> tuple[float, int]:
    start = time.process_time()
    baskets = Baskets.from_log(read_log(path))
    seconds = time.process_time() - start
    if len(baskets.items) < 0.999 * total:
        raise SystemExit(f"{len(baskets.items)} of {total} events were loaded")
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", nargs="+", type=int, default=[1_500_000, 15_000_000])
    sizes = parser.parse_args().events
    if min(sizes) < EVENTS_AN_ITEM:
        parser.error(f"--events must be {EVENTS_AN_ITEM} or more")
    print("| File | Events | Seconds | µs an event | Peak, GB |\n|---|---|---|---|---|")
    for kind in KINDS:
        for total in sizes:
            with tempfile.TemporaryDirectory() as folder:
                _alone(write, kind, total, Path(folder, "log"))
                seconds, peak = _alone(load, total, Path(folder, "log"))
            figures = f"{seconds:.1f} | {seconds / total * 1e6:.2f} | {peak / 1e9:.2f}"
            print(f"| {kind} | {total:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
