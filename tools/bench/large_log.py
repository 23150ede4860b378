"""Measures the time and the memory of a short run on generated logs of two sizes.

    python -m tools.bench.large_log

Each run reads its log, chooses its settings, trains 100 steps, evaluates and exports. Memory is
each process's highest resident set, with the pages of mapped files, from /proc.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tools.bench.traffic_model import print_table

EVENTS_A_USER, EVENTS_AN_ITEM = 15, 30
_EVENTS_AT_ONCE, _SECONDS_BETWEEN_SAMPLES = 500_000, 0.5


def some_events(total: int, start: int) -> pa.Table:
    """Users, items and times are uniform and unsorted, which is the worst case for every cache."""
    rng, count = np.random.default_rng(start), min(_EVENTS_AT_ONCE, total - start)

    def ids(distinct: int, width: int) -> pa.Array:
        numbers = pa.array(rng.integers(distinct, size=count))
        return pc.utf8_lpad(numbers.cast(pa.string()), width, "x")

    columns = {
        "user_id": ids(total // EVENTS_A_USER, 36),
        "item_id": ids(total // EVENTS_AN_ITEM, 10),
        "rating": pa.array(rng.integers(1, 6, size=count)),
        "timestamp": pa.array(rng.integers(16 * 10**8, 17 * 10**8, count), pa.timestamp("s")),
    }
    return pa.table(columns)


def write(total: int, path: Path) -> None:
    with pq.ParquetWriter(path, some_events(total, 0).schema) as file:
        for start in range(0, total, _EVENTS_AT_ONCE):
            file.write_table(some_events(total, start))


def peaks_of(process: subprocess.Popen[bytes]) -> tuple[int, int]:
    """Waits for the command. Returns its own peak in bytes, and the highest of its ranks."""
    peaks: dict[str, int] = {}
    while process.poll() is None:
        with contextlib.suppress(OSError, IndexError):  # a process has just ended
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            for pid in (str(process.pid), *children.split()):
                status = Path(f"/proc/{pid}/status").read_text()
                peaks[pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
        time.sleep(_SECONDS_BETWEEN_SAMPLES)
    if process.returncode:
        raise SystemExit(f"dynemb train has failed with status {process.returncode}")
    return peaks.pop(str(process.pid)), max(peaks.values())


def measure(events: int, folder: Path) -> list[str]:
    write(events, log := folder / "log.parquet")
    flags = f"--data={log}", f"--out={folder / 'run'}", "--steps=100", "--device=cpu"
    command, start = [sys.executable, "-m", "megatron_dynemb.cli", "train", *flags], time.time()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        launcher, rank = peaks_of(process)
    until_training = (folder / "run" / "config.json").stat().st_mtime - start
    seconds = f"{until_training:.0f}", f"{time.time() - start:.0f}"
    return [f"{events:,}", *seconds, f"{launcher / 1e9:.2f}", f"{rank / 1e9:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", nargs="+", type=int, default=[10_000_000, 100_000_000])
    lines = []
    for events in parser.parse_args().events:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(measure(events, Path(folder)))
    titles = "Seconds until training", "Seconds in all", "The launcher, GB", "A rank, GB"
    print_table(["Events", *titles], lines)


if __name__ == "__main__":
    main()
