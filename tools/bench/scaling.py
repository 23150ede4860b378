"""Counts a step's waits, collectives, launches and bytes on 1 to 16 ranks, beside their model.

The ranks are real processes. They run the CUDA kernels on the emulated device, over a backend that
behaves as NCCL does. Nothing is timed.
"""

import argparse
import contextlib
import importlib
from typing import NamedTuple

import torch
import torch.distributed as dist

import megatron_dynemb as de
from tools.bench import scaling_model
from tools.bench.scaling_model import Control
from tools.bench.traffic import Listener, batch_of
from tools.bench.traffic_model import Load, megabytes, print_table

LOAD = Load(bags=256, length=1, rows=20_000, dim=16, microbatches=2)
_WARM_UP_STEPS = 2  # after which buffers have stopped growing


class Counts(NamedTuple):
    control: Control
    bytes_sent: float


def count(load: Load, tables: int, *, clipped: bool) -> Counts:
    """Trains new tables, and returns what this rank does in one step. Collective."""
    emulation = importlib.import_module("tests.emulation.device")
    modules = {f"t{i}": de.Embedding(de.Table(f"t{i}", load.dim)) for i in range(tables)}
    model = de.EmbeddingCollection(modules)
    optimizer = de.EmbeddingOptimizer(model)
    device = torch.get_default_device()
    with torch.device("cpu"):
        batches = [batch_of(load, dist.get_rank() * tables + i) for i in range(tables)]
    keys_MTB1 = torch.stack(batches, 1).to(device)
    microbatches = [dict(zip(modules, keys, strict=True)) for keys in keys_MTB1]
    upstream = [torch.ones(load.bags, 1, load.dim, device=device)] * tables

    def step() -> None:
        for features in microbatches:
            torch.autograd.backward(list(model(features).values()), upstream)
        if clipped:
            optimizer.clip_grad_norm_(1.0)
        optimizer.step()

    for _ in range(_WARM_UP_STEPS):
        step()
    with emulation.waits() as waits, emulation.operations() as launches:
        step()
    with Listener() as heard:
        step()
    return Counts(Control(len(waits), heard.collectives, len(launches)), sum(heard.bytes_to))


def summarize(of_ranks: list[Counts]) -> Counts:
    """Returns the most that any rank does, and the bytes of the mean rank."""
    controls, sent = zip(*of_ranks, strict=True)
    return Counts(Control(*map(max, zip(*controls, strict=True))), sum(sent) / len(sent))


def predict(load: Load, tables: int, ranks: int, *, clipped: bool) -> Counts:
    control = scaling_model.control(ranks, load.microbatches, clipped=clipped)
    return Counts(control, sum(scaling_model.bytes_sent(load, tables, ranks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--tables", type=int, nargs="+", default=[2, 30])
    options = parser.parse_args()
    if min(*options.ranks, *options.tables) < 1:
        parser.error("--ranks and --tables must be at least 1")
    emulation, devices, pools = (
        importlib.import_module(f"tests.{name}")
        for name in ("emulation.device", "devices", "ranks")
    )
    lines = []
    for ranks in options.ranks:
        with (
            devices.under_test(emulation.install()),
            contextlib.closing(pools.Ranks(ranks, 600, emulation.BACKEND)) as pool,
        ):
            found = [pool.run(count, LOAD, n, clipped=True, timeout=900) for n in options.tables]
        for tables, counted in zip(options.tables, map(summarize, found), strict=True):
            model = predict(LOAD, tables, ranks, clipped=True)
            pairs = [*zip(counted.control, model.control, strict=True)]
            sent = f"{megabytes(counted.bytes_sent)} ({megabytes(model.bytes_sent)})"
            lines.append([str(ranks), str(tables), *(f"{a} ({b})" for a, b in pairs), sent])
    print(f"A rank's clipped step, for {LOAD}. In brackets: the model.\n")
    print_table(["Ranks", "Tables", "Waits", "Collectives", "Launches", "Sent, MB"], lines)


if __name__ == "__main__":
    main()
