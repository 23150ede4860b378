"""Measures the time and the peak memory of reading a generated log into baskets.

Each log is read in a process of its own. Memory is that whole process's highest resident set, with
torch and PyArrow loaded. Time is the CPU time of all its threads, without the imports.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.logs import Columns, read_log

EVENTS_A_USER, EVENTS_AN_ITEM, EVENTS_AN_ORDER = 15, 30, 4
CHUNK = 500_000
KINDS = ("Parquet, string ids", "CSV, string ids", "CSV, string ids, every column")


def events(kind: str, total: int, start: int) -> pa.Table:
    """Users, items and times are uniform and unsorted, which is the worst case for every cache."""
    rng, count = np.random.default_rng(start), min(CHUNK, total - start)
    items = rng.integers(total // EVENTS_AN_ITEM, size=count)
    columns = {
        "user_id": _text(rng.integers(total // EVENTS_A_USER, size=count), 36),
        "item_id": _text(items, 10),
        "rating": pa.array(rng.integers(1, 6, size=count)),
        "timestamp": pa.array(rng.integers(16 * 10**8, 17 * 10**8, count), pa.timestamp("s")),
    }
    if kind.endswith("every column"):
        slashed = pc.replace_substring(columns["timestamp"].cast(pa.string()), "-", "/")
        columns["timestamp"] = pc.binary_join_element_wise(slashed, "+0100", " ")
        columns["title"] = _text(items, 30)
        columns["genres"] = pc.binary_join_element_wise("new", _text(items % 100, 8), "|")
        columns["order"] = _text(np.arange(start, start + count) // EVENTS_AN_ORDER, 36)
    return pa.table(columns)


def _text(numbers: np.ndarray, width: int) -> pa.Array:
    return pc.utf8_lpad(pa.array(numbers).cast(pa.string()), width, "x")


def write(kind: str, total: int, path: Path) -> None:
    writer = pyarrow.csv.CSVWriter if kind.startswith("CSV") else pq.ParquetWriter
    with writer(path, events(kind, total, 0).schema) as file:
        for start in range(0, total, CHUNK):
            file.write_table(events(kind, total, start))


def load(kind: str, total: int, path: Path) -> tuple[float, int]:
    columns = Columns(basket="order" if kind.endswith("every column") else None)
    start = time.process_time()
    baskets = Baskets.from_log(read_log(path, columns))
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
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
            ):
                pool.submit(write, kind, total, Path(folder, "log")).result()
                seconds, peak = pool.submit(load, kind, total, Path(folder, "log")).result()
            figures = f"{seconds:.1f} | {seconds / total * 1e6:.2f} | {peak / 1e9:.2f}"
            print(f"| {kind} | {total:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
