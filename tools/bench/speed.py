"""Times a training step beside torch's sparse embeddings and FBGEMM, on one rank.

The sides take turns, step by step, on the same ids and threads. A shared machine moves absolute
times, so the result is the ratio of the medians, with the quartiles of the steps' own ratios.
"""

import argparse
import importlib.util
import statistics
import time
from dataclasses import dataclass

import torch

from megatron_dynemb import kernels
from tools.bench.sides import Fbgemm, Ours, Side, Torch
from tools.bench.workloads import WORKLOADS, Sampler, Workload, keys_of

WARM_UP_STEPS = 3
PEERS = {"Adagrad": "torch Adagrad", "Adam": "torch SparseAdam", "RowWiseAdagrad": "FBGEMM"}


@dataclass(frozen=True)
class Comparison:
    ours: list[float]
    peer: list[float]
    row_error: float | None  # against torch, where its formula is ours

    def cells(self) -> list[str]:
        ours, peer = statistics.median(self.ours), statistics.median(self.peer)
        low, _, high = statistics.quantiles(
            p / o for o, p in zip(self.ours, self.peer, strict=True)
        )
        error = "" if self.row_error is None else f"{self.row_error:.0e}"
        ratio = f"**{peer / ours:.2f}** ({low:.2f} to {high:.2f})"
        return [f"{1000 * ours:.1f}", f"{1000 * peer:.1f}", ratio, error]


def compare(workload: Workload, rule: str, steps: int) -> Comparison:
    sampler = Sampler(workload)
    upstream, keys = sampler.upstream_gradients(), keys_of(torch.arange(workload.rows))
    ours = Ours(workload, upstream, rule)
    peer: Side
    if rule == "RowWiseAdagrad":
        peer = Fbgemm(workload, upstream)
    else:
        peer = Torch(workload, upstream, rule, [table.read(keys) for table in ours.tables])
    times: dict[Side, list[float]] = {ours: [], peer: []}
    for turn in range(WARM_UP_STEPS + steps):
        step = sampler.step()
        for side in (ours, peer) if turn % 2 else (peer, ours):
            run = side.prepare(step)
            start = time.perf_counter()
            run()
            times[side].append(time.perf_counter() - start)
    row_error = None
    if isinstance(peer, Torch) and rule == "Adagrad":
        pairs = zip(ours.tables, (module.weight.detach() for module in peer.modules), strict=True)
        row_error = max(
            float(((table.read(keys) - rows).norm(dim=1) / rows.norm(dim=1)).max())
            for table, rows in pairs
        )
        if not row_error <= 1e-5:
            raise SystemExit(f"our rows differ from torch's by {row_error:.1e} of their size")
    return Comparison(times[ours][WARM_UP_STEPS:], times[peer][WARM_UP_STEPS:], row_error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--optimizers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if options.steps < 2 or min(options.threads) < 1:
        parser.error("--steps must be at least 2, and --threads at least 1")
    if "RowWiseAdagrad" in options.optimizers and not importlib.util.find_spec("fbgemm_gpu"):
        parser.error("FBGEMM is not installed: run `make bench`, or pass --optimizers Adagrad Adam")
    torch.sparse.check_sparse_tensor_invariants.disable()  # its default, without the warning
    print(
        f"torch {torch.__version__}, {kernels.instruction_set()} kernels, {options.steps} steps\n"
    )
    print("| Workload | Threads | Peer | Ours, ms | Peer, ms | Times as fast | Row error |")
    print("|---" * 7 + "|")
    for name in options.workloads:
        for threads in options.threads:
            torch.set_num_threads(threads)
            for rule in options.optimizers:
                cells = compare(WORKLOADS[name], rule, options.steps).cells()
                print("|", " | ".join([name, str(threads), PEERS[rule], *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
