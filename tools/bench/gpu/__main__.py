"""Times a step on one GPU in every mode, and checks our rows against the oracle.

On the emulated device the peers run on the CPU, and no time means anything.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib
import json
import os
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from megatron_dynemb.files import replacing
from tools.bench.gpu import report
from tools.bench.gpu.contest import Contest, draw
from tools.bench.gpu.modes import DYNAMICEMB, HOST_ROWS, RULES, Mode, modes


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.gpu", description=__doc__)
    add, names = parser.add_argument, list(modes(DYNAMICEMB, HOST_ROWS))
    add("--device", choices=["cuda", "emulated"], default="cuda")
    add("--modes", nargs="+", choices=names, default=names)
    add("--rules", nargs="+", choices=list(RULES), default=list(RULES))
    add("--tables", type=int, default=DYNAMICEMB.tables)
    add("--ids", type=int, default=DYNAMICEMB.bags, help="of a table in a microbatch")
    add("--rows", type=int, help="of a table on the GPU; by default DynamicEmb's, or what fits")
    add("--host-rows", type=int, help="the same, in the modes with host memory")
    add("--steps", type=int, default=20)
    add("--json", type=Path, help="a file that gets each result as soon as it is there")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if options.tables < 1 or options.steps < 2 or options.ids < 100:
        parser.error("it takes at least 1 table, 2 steps and 100 ids")
    if any(rows is not None and rows < 100 for rows in (options.rows, options.host_rows)):
        parser.error("a table takes at least 100 rows")
    return options


def _chosen_modes(options: argparse.Namespace, device: torch.device) -> dict[str, Mode]:
    """Tables leave a quarter of the GPU to ids and gradients, and pin a quarter of the host."""
    row_bytes = options.tables * DYNAMICEMB.dim * 4 * max(RULES.values())
    sides = 3 if find_spec("fbgemm_gpu") else 2
    on_gpu = torch.get_device_module(device).mem_get_info()[0] * 3 // 4 // sides
    on_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    rows = options.rows or min(DYNAMICEMB.rows, on_gpu // row_bytes)
    workload = dataclasses.replace(DYNAMICEMB, tables=options.tables, rows=rows, bags=options.ids)
    every = modes(workload, options.host_rows or min(HOST_ROWS, on_host // row_bytes))
    return {name: every[name] for name in options.modes}


def _describe(name: str, mode: Mode, rule: str, *, comparable: bool) -> dict[str, Any]:
    """Published times and targets hold only for DynamicEmb's number of ids, on a GPU."""
    return {
        "mode": name,
        "meaning": mode.meaning,
        "rule": rule,
        "rows": mode.workload.rows,
        "published_ms": mode.published_ms[rule] if mode.published_ms and comparable else None,
        "target": mode.target if comparable and rule == next(iter(RULES)) else None,
    }


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    if on_gpu := options.device == "cuda":
        device = home = torch.device("cuda", torch.cuda.current_device())
    else:
        device = importlib.import_module("tests.emulation.device").install()
        home = torch.device("cpu")
    torch.sparse.check_sparse_tensor_invariants.disable()  # its default, without the warning
    chosen = _chosen_modes(options, device)
    comparable = on_gpu and (options.tables, options.ids) == (DYNAMICEMB.tables, DYNAMICEMB.bags)
    feed_of = functools.cache(lambda workload: draw(workload, options.steps, home))
    where = torch.cuda.get_device_name() if on_gpu else "the emulated device"
    record: dict[str, Any] = {"device": where, "steps": options.steps, "results": []}

    @contextlib.contextmanager
    def recording(result: dict[str, Any], verb: str) -> Iterator[None]:
        """A mode that fails, such as for lack of memory, does not keep the others from running."""
        print(f"{verb} {result['mode']} with {result['rule']}", flush=True)
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            result["error"] = repr(error)[:500]
        if options.json:
            with replacing(options.json) as draft:
                draft.write_text(json.dumps(record, indent=1))
        gc.collect()  # these tables, before the next ones are made

    def contest(result: dict[str, Any]) -> Contest:
        mode = chosen[result["mode"]]
        return Contest(mode, result["rule"], feed_of(mode.workload), device)

    for rule in options.rules:
        for name, mode in chosen.items():
            record["results"].append(result := _describe(name, mode, rule, comparable=comparable))
            with recording(result, "Timing"):
                result |= contest(result).time()
    for result in record["results"][: len(chosen)]:
        with recording(result, "Counting"):
            result["counts"] = contest(result).count()
    print(f"\n{report.markdown(record)}")
    return 0 if all("error" not in r and r["rows_match"] for r in record["results"]) else 1


if __name__ == "__main__":
    raise SystemExit(main())
