"""Compares a DLRM on bounded tables with one on ids hashed into fixed tables, at equal bytes.

    python -m tools.bench.hashing FOLDER --plot docs/hashing.svg

The folder has RecBole's ml-100k.inter. Each model makes one pass in time order, and is tested on
the last tenth. It has no history and no categories, so that the ids carry everything.
"""

import argparse
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

import megatron_dynemb as de
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.ranking.config import DlrmRankConfig
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.preparing import Prepared, prepare
from megatron_dynemb.recipes.ranking.evaluation.metrics import measure
from megatron_dynemb.recipes.ranking.models.dlrm import DlrmRanker
from megatron_dynemb.recipes.ranking.serving import logits_of
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.settings import TrainConfig
from tools.bench.ranking import discounts
from tools.bench.traffic_model import print_table

ROW_BYTES = 4 * DlrmRankConfig.dim + 4
"""Weights, and the state of row-wise Adagrad."""
EXTRA_BYTES, COUNTER_BYTES = 41, 45
"""For a row's key, index and score, and for a key that is being counted. See the manual."""
COUNTERS_SHARE = 0.2
SIDES = "hashed", "LFU", "LFU and admission"
_KIB = {"MovieLens-100K": (8, 16, 32, 64, 128, 256), "The groceries": (32, 128, 512, 2048, 8192)}


@dataclass(frozen=True, kw_only=True)
class WithCounters(DlrmRankConfig):
    """The recipe leaves the number of counters at its default, which would not fit a budget."""

    def table_options(self, *, of_ids: bool) -> dict[str, Any]:
        assert self.capacity is not None
        budget = self.capacity * (ROW_BYTES + EXTRA_BYTES)
        admission = de.MinFrequency(2, counters=int(budget * COUNTERS_SHARE) // COUNTER_BYTES)
        capacity = int(self.capacity * (1 - COUNTERS_SHARE))
        return super().table_options(of_ids=of_ids) | {"capacity": capacity, "admission": admission}


def hashed(examples: Examples, rows: int, seed: int) -> Examples:
    """An ideal hash: each distinct id draws its row."""

    def slots(keys: Ints) -> Ints:
        distinct, places = np.unique(keys, return_inverse=True)
        return rng.integers(rows, size=len(distinct))[places].reshape(keys.shape)

    rng = np.random.default_rng(seed)
    columns: Any = {
        name: slots(getattr(examples, name)) for name in ("users_N", "items_N", "ids_NK")
    }
    return replace(examples, **columns)


def auc_of(side: str, budget: int, data: Prepared, training: TrainConfig) -> float:
    """`budget` is the bytes of each table."""
    examples, settings = data.examples, dict[str, Any](max_length=0, user_dropout=0.0)
    if side == "hashed":
        examples = hashed(examples, budget // ROW_BYTES, training.seed)
    else:
        settings["capacity"] = budget // (ROW_BYTES + EXTRA_BYTES)
    torch.manual_seed(training.seed)
    config = (WithCounters if side == SIDES[-1] else DlrmRankConfig)(**settings)
    model = DlrmRanker(config, data.memory, training=training)
    optimizers = torch.optim.Adam(model.parameters(), training.lr), de.EmbeddingOptimizer(model)
    end, size = len(examples) * 9 // 10, training.batch_size
    for start in range(0, end, size):
        model(model.microbatch(examples[start : min(start + size, end)])).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    test = examples[end:]
    return measure(logits_of(model.eval(), test)[:, 0], test.labels_NL[:, 0], None)["AUC"]


def draw(results: dict[str, dict[str, list[float]]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bench", "font.size": 9})
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    for axes, (name, sides) in zip(figure.subplots(ncols=2), results.items(), strict=True):
        for side, aucs in sides.items():
            axes.plot(_KIB[name], aucs, "o-", label=side)
        axes.set_xscale("log", base=2)
        axes.set_xticks(_KIB[name], map(str, _KIB[name]))
        axes.set(title=name, xlabel="KiB for each table", ylabel="AUC on the last tenth")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--seeds", type=int, default=4)
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        pq.write_table(discounts(), groceries := Path(scratch, "discounts.parquet"))
        films = shutil.copy(arguments.folder / "ml-100k.inter", scratch)  # away from its genres
        sets = (films, "rating>=4", 256), (str(groceries), "discounted", 4096)
        for name, (path, label, size) in zip(_KIB, sets, strict=True):
            training = TrainConfig(epochs=1.0, batch_size=size, lr=0.003)
            data = prepare(DlrmRankConfig(data=path, label_column=label), training, Cache())
            seeded = [replace(training, seed=seed) for seed in range(arguments.seeds)]
            results[name] = {
                side: [
                    float(np.mean([auc_of(side, kib << 10, data, each) for each in seeded]))
                    for kib in _KIB[name]
                ]
                for side in SIDES
            }
            lines = [
                [side, *(f"{auc:.4f}" for auc in aucs)] for side, aucs in results[name].items()
            ]
            print_table([name, *(f"{kib:,} KiB" for kib in _KIB[name])], lines)
    if arguments.plot:
        draw(results, arguments.plot)


if __name__ == "__main__":
    main()
