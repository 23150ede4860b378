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

from tools.bench import loading
from tools.bench.traffic_model import print_table

_SECONDS_BETWEEN_SAMPLES = 0.5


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
    loading.write(loading.KINDS[0], events, log := folder / "log.parquet")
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
