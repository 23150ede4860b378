"""Times a step on one GPU: 10 tables of width 128, with about 1,050,000 ids in a microbatch.

Ours, ours in two tiers, torch's sparse embedding and FBGEMM take turns on the same ids. Our rows
are checked against the oracle. On the emulated device the peers run on the CPU, and no time counts.
"""

import argparse
import dataclasses
import gc
import importlib
import itertools
import json
import operator
import os
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import megatron_dynemb as de
from tools.bench import gpu_peers, oracle
from tools.bench.sides import Ours, Phases, Side
from tools.bench.workloads import Feature, Sampler, Step, Workload, keys_of

GPU = Workload(tables=10, rows=0, dim=128, bags=105_000, longest_bag=None)
RULES = {"SGD": 1, "Adam": 3}
"""How many floats a table keeps for each weight."""
MICROBATCHES = 1, 8
WARM_UP_STEPS = 3
OURS, TIERED, FBGEMM = "ours", "ours, a quarter on the device", "FBGEMM"

Laps = dict[str, list[dict[str, float]]]
"""For each side and step, the milliseconds of each phase."""


def rows_that_fit() -> int:
    """Under Adam, for all sides at once. Half of the memory is left for ids and gradients."""
    row_bytes = GPU.tables * GPU.dim * 4 * RULES["Adam"]
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(torch.cuda.mem_get_info()[0] / 2 / 3.25, host / 4) / row_bytes)


def draw(workload: Workload, steps: int, device: torch.device) -> tuple[list[Step], list[Tensor]]:
    """Steps of each number of microbatches in turn, and the upstream gradients."""
    sampler = Sampler(dataclasses.replace(workload, microbatches=1))
    offsets = torch.arange(workload.bags + 1, device=device)

    def microbatch() -> list[Feature]:
        return [Feature(feature.rows.to(device), offsets) for feature in sampler.step()[0]]

    counts = [count for count in MICROBATCHES for _ in range(WARM_UP_STEPS + steps)]
    drawn = [[microbatch() for _ in range(count)] for count in counts]
    return drawn, [gradient.to(device) for gradient in sampler.upstream_gradients()]


def milliseconds(phases: Phases, device: torch.device) -> dict[str, float]:
    """Of each phase. Events also count the time for which the GPU waits for the host."""

    def mark() -> Any:
        if device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    marks = [("", mark())] + [(name, mark()) for name in phases]
    wait()
    laps: dict[str, float] = defaultdict(float)
    for (_, start), (name, end) in itertools.pairwise(marks):
        laps[name] += start.elapsed_time(end) if device.type == "cuda" else 1000 * (end - start)
    return laps


def contest(
    workload: Workload, rule: str, feed: oracle.Feed, device: torch.device
) -> dict[str, Any]:
    """All sides under one optimizer. `feed` is where the peers are."""
    upstream = [gradient.to(device) for gradient in feed.upstream]
    quarter = de.Storage(device_bytes=workload.rows * workload.dim * RULES[rule])
    with device:
        ours = {
            OURS: Ours(workload, upstream, rule),
            TIERED: Ours(workload, upstream, rule, storage=quarter),
        }
    sides: dict[str, Side] = {**ours, "torch": gpu_peers.Torch(workload, feed.upstream, rule)}
    notes = {}
    try:
        sides[FBGEMM] = gpu_peers.Fbgemm(workload, feed.upstream, rule)
        milliseconds(sides[FBGEMM].prepare(feed.steps[0]), device)
    except Exception as error:  # a build for another torch or device can raise anything
        sides.pop(FBGEMM, None)
        notes[FBGEMM] = f"not run ({type(error).__name__}: {str(error).strip()[:200]})"

    expected = []
    with (home := feed.upstream[0].device):
        for index, table in enumerate(ours[OURS].tables):
            watched = oracle.watched_rows([feed], index)
            first = table.read(keys_of(watched)).to(home)
            expected.append((keys_of(watched), oracle.train([feed], index, watched, first, rule)))

    laps: dict[int, Laps] = {count: {name: [] for name in sides} for count in MICROBATCHES}
    for turn, step in enumerate(feed.steps):
        moved = [[Feature(f.rows.to(device), f.offsets) for f in features] for features in step]
        for name in list(sides)[:: 1 if turn % 2 else -1]:
            phases = sides[name].prepare(moved if name in ours else step)
            laps[len(step)][name].append(milliseconds(phases, device))

    errors = {
        name: [
            oracle.largest_error(table.read(keys).to(home), rows)
            for table, (keys, rows) in zip(side.tables, expected, strict=True)
        ]
        for name, side in ours.items()
    }
    return {
        "rule": rule,
        "times": [line for count in laps for line in _summarise(count, laps[count])],
        "row_errors": {name: max(each) for name, each in errors.items()},
        "rows_match": all(e <= oracle.TOLERANCE for each in errors.values() for e in each),
        "notes": notes,
    }


def _summarise(microbatches: int, laps: Laps) -> list[dict[str, Any]]:
    timed = {name: steps[WARM_UP_STEPS:] for name, steps in laps.items()}
    totals = {name: [sum(step.values()) for step in steps] for name, steps in timed.items()}
    return [
        {
            "microbatches": microbatches,
            "side": name,
            "ms": statistics.median(totals[name]),
            "phases_ms": {
                phase: statistics.median(step[phase] for step in steps) for phase in steps[0]
            },
            "over_ours": statistics.median(totals[name]) / statistics.median(totals[OURS]),
            "quartiles": statistics.quantiles(
                map(operator.truediv, totals[name], totals[OURS]), method="inclusive"
            )[::2],
        }
        for name, steps in timed.items()
    ]


def markdown(record: dict[str, Any]) -> str:
    lines = [f"{record['tables']} tables of {record['rows']:,} rows, {record['ids']:,} ids each\n"]
    lines += ["| Optimizer | Microbatches | Side | ms a step | Over ours |", "|---" * 5 + "|"]
    notes = []
    for result in record["contests"]:
        rule = result["rule"]
        for line in result["times"]:
            side = line["side"] + ", updating in every backward" * (line["side"] == FBGEMM)
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(line["over_ours"], *line["quartiles"])
            lines.append(
                f"| {rule} | {line['microbatches']} | {side} | {line['ms']:.2f} | {ratio} |"
            )
        verdict = "match the oracle" if result["rows_match"] else "DIFFER from the oracle"
        notes.append(f"{rule}: rows {verdict}, off by {max(result['row_errors'].values()):.0e}")
        notes += [f"{rule}: {name} {note}" for name, note in result["notes"].items()]
    return "\n".join([*lines, "", *notes])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "emulated"], default="cuda")
    parser.add_argument("--tables", type=int, default=GPU.tables)
    parser.add_argument("--rows", type=int, help="of a table; by default as many as fit")
    parser.add_argument("--ids", type=int, default=GPU.bags, help="of a table in a microbatch")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--json", type=Path, help="a file for the results")
    options = parser.parse_args(arguments)
    if options.device == "emulated":
        if options.rows is None:
            parser.error("--device emulated needs --rows")
        device = importlib.import_module("tests.emulation.device").install()
    elif torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    else:
        parser.error("torch finds no GPU")
    rows = rows_that_fit() if options.rows is None else options.rows
    if min(options.tables, options.steps - 1, rows - 99, options.ids - 99) < 1:
        parser.error("it takes at least 1 table, 2 steps, 100 rows and 100 ids")
    torch.sparse.check_sparse_tensor_invariants.disable()  # its default, without the warning

    workload = dataclasses.replace(GPU, tables=options.tables, rows=rows, bags=options.ids)
    home = device if device.type == "cuda" else torch.device("cpu")
    feed = oracle.Feed(*draw(workload, options.steps, home))
    record: dict[str, Any] = {"tables": options.tables, "rows": rows, "ids": options.ids}
    record |= {"steps": options.steps, "contests": []}
    for rule in RULES:
        record["contests"].append(contest(workload, rule, feed, device))
        if options.json:
            options.json.write_text(json.dumps(record, indent=1))
        gc.collect()  # this contest's tables, before the next one's are made
    print(markdown(record))
    return 0 if all(result["rows_match"] for result in record["contests"]) else 1


if __name__ == "__main__":
    raise SystemExit(main())
