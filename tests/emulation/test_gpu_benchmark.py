"""The GPU benchmark runs each of its modes as it is described. No time here means anything."""

import copy
import json
import subprocess
import sys

import pytest

from tools.bench.gpu import meters, report

TINY = "--tables=2", "--rows=600", "--host-rows=600", "--ids=100", "--steps=2", "--rules=Adam"
WITH_HOST = {"cache", "smaller-cache", "tenth", "host"}
PHASES = ["forward", "backward", "finalize", "update"]


@pytest.fixture(scope="module")
def record(emulated, tmp_path_factory):
    file = tmp_path_factory.mktemp("benchmark") / "record.json"
    command = sys.executable, "-m", "tools.bench.gpu", "--device=emulated", f"--json={file}"
    done = subprocess.run([*command, *TINY], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return json.loads(file.read_bytes())


def test_every_mode_reaches_the_oracle_with_its_rows_where_it_says(record):
    tables = {result["mode"]: result["first_table"] for result in record["results"]}
    assert tables.keys() == {"device", "microbatches", "full", "POOL", "MANY", *WITH_HOST}
    assert all(0 < result["row_error"] < 1e-5 for result in record["results"])
    assert {mode for mode, table in tables.items() if table["evictions"]} == {"full"}
    assert {mode for mode, table in tables.items() if table["host_rows"]} == WITH_HOST
    assert [tables[mode]["host_rows"] for mode in ("tenth", "host")] == [540, 600]
    assert {table["rows"] for table in tables.values()} == {600}


def test_each_phase_has_its_copy_its_launches_and_its_waits(record):
    once, eight_times = (result["counts"] for result in record["results"][:2])
    assert (once["forward"]["waits"], eight_times["forward"]["waits"]) == (1, 8)
    assert once["backward"]["waits"] == 0 < once["backward"]["launches"]
    for result in record["results"]:
        ours, copies = (result["sides"][side]["phases_ms"] for side in ("ours", "copies"))
        assert [*ours] == [*copies] == [*result["counts"]] == PHASES


def test_only_a_gpu_is_held_to_the_targets(record):
    assert all(result["target"] is result["published_ms"] is None for result in record["results"])
    first = (record := copy.deepcopy(record))["results"][0]
    first |= {"published_ms": 2.4, "target": 1.5}
    for ms, cells in {2.0: "| 1.20 | 1.50: missed by 20% |", 1.2: "| 2.00 | 1.50: met |"}.items():
        first["sides"]["ours"]["ms"] = ms
        assert cells in report.markdown(record)


def test_launches_and_waits_are_read_from_the_profilers_trace():
    events = [("kernel", "pool", 3), ("kernel", "pool", 4), ("gpu_memcpy", "DtoH", 1)]
    events += [("cuda_runtime", name, 9) for name in ("cudaLaunchKernel", "cudaStreamSynchronize")]
    trace = [{"cat": kind, "name": name, "dur": us} for kind, name, us in events]
    found = meters.activity_of({"traceEvents": [*trace, {"name": "process_name"}]})
    assert (found.launches, found.waits, found.kernel_us) == (3, 1, {"pool": 7, "DtoH": 1})
