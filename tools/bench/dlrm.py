"""Measures the examples a second of our DLRM recipe, beside TorchRec's DLRM of the same shape.

    python -m tools.bench.dlrm

Both train on the same generated table, step by step in turns, with one thread on each rank. A step
includes making its batch. Ours runs through Megatron and clips its gradients. TorchRec gets ids
that are rows already, and fuses its update into backward.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron_dynemb.cli.ranks import run_on_ranks
from megatron_dynemb.recipes.ranking.config import DlrmRankConfig
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.preparing import prepare
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.settings import JobConfig, TrainConfig
from tools.bench.traffic_model import print_table
from tools.bench.turns import MEMORY_SETTINGS

NUMBERS, ROWS, ZIPF = 13, 100_000, 1.1
WARM_UP, STEPS = 5, 25
TRAINING = TrainConfig(steps=WARM_UP + STEPS, batch_size=4096, lr=0.003, holdout="none")
SHARDINGS = "table_wise", "row_wise"


def write(columns: int, path: Path) -> None:
    rng, count = np.random.default_rng(0), (WARM_UP + STEPS) * TRAINING.batch_size
    table: dict[str, Any] = {"label": rng.integers(2, size=count)}
    table |= {f"I{n}": rng.geometric(0.05, count) for n in range(NUMBERS)}
    table |= {f"C{n}": rng.zipf(ZIPF, count) % ROWS for n in range(columns)}
    pq.write_table(pa.table(table), path)


def torchrec_step(
    config: DlrmRankConfig, examples: Examples, sharding: str
) -> Callable[[int], None]:
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.models.dlrm import DLRM

    names, ranks = [f"C{n}" for n in range(examples.ids_NK.shape[1])], dist.get_world_size()
    tables = [torchrec.EmbeddingBagConfig(ROWS, config.dim, n, feature_names=[n]) for n in names]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    options = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": config.table_lr}
    sharder, place = (
        EmbeddingBagCollectionSharder(fused_params=options),
        getattr(sharding_plan, sharding),
    )
    places = {
        name: place(*[at % ranks] * (sharding == "table_wise"), compute_kernel="fused")
        for at, name in enumerate(names)
    }
    plan = sharding_plan.construct_module_sharding_plan(
        bags, places, sharder, local_size=ranks, world_size=ranks, device_type="cpu"
    )
    width = config.mlp_width
    model = DistributedModelParallel(
        DLRM(bags, 2 * NUMBERS, [width, config.dim], [width, width, 1]),
        device=torch.device("cpu"),
        plan=ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
        sharders=[sharder],
    )
    dense = [each for name, each in model.named_parameters() if "sparse_arch" not in name]
    optimizer, size = torch.optim.AdamW(dense, TRAINING.lr), TRAINING.batch_size // ranks
    lengths = torch.ones(size * len(names), dtype=torch.int64)

    def step(number: int) -> None:
        batch = examples[((number - 1) * ranks + dist.get_rank()) * size :][:size]
        numbers = np.c_[np.nan_to_num(batch.numbers_NF), np.isnan(batch.numbers_NF)]
        ids = torchrec.KeyedJaggedTensor(
            names, torch.from_numpy(batch.ids_NK.T.ravel()), lengths=lengths
        )
        logits = model(torch.from_numpy(numbers), ids)
        F.binary_cross_entropy_with_logits(
            logits, torch.from_numpy(batch.labels_NL).float()
        ).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def on_rank(config: DlrmRankConfig, folder: Path) -> None:
    warnings.simplefilter("ignore")
    from megatron_dynemb.recipes.ranking.recipe import Ranking
    from megatron_dynemb.recipes.run.trainer import Trainer

    torch.set_num_threads(1)
    examples = prepare(config, TRAINING, Cache(folder)).examples
    shardings = SHARDINGS[: dist.get_world_size()]
    sides: dict[str, Any] = {each: torchrec_step(config, examples, each) for each in shardings}
    job = JobConfig(device="cpu", microbatches=1)
    sides["ours"] = Trainer(Ranking(config, TRAINING, Cache(folder)), TRAINING, job).step
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(1, WARM_UP + STEPS + 1):
        for name, step in sides.items():
            dist.barrier()
            start = time.perf_counter()
            step(number)
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        means = {name: statistics.fmean(each[WARM_UP:]) for name, each in seconds.items()}
        (folder / "seconds.json").write_text(json.dumps(means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", nargs="+", type=int, default=[26, 100, 200])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    arguments, lines = parser.parse_args(), []
    os.environ.update(MEMORY_SETTINGS)
    for columns in arguments.columns:
        with tempfile.TemporaryDirectory() as scratch:
            write(columns, path := Path(scratch, "table.parquet"))
            config = DlrmRankConfig(data=str(path), order="time")
            prepare(config, TRAINING, Cache(path.parent))
            for ranks in arguments.ranks:
                run_on_ranks(functools.partial(on_rank, config, path.parent), ranks=ranks)
                seconds = json.loads((path.parent / "seconds.json").read_text())
                ours, theirs = seconds.pop("ours"), min(seconds.values())
                rates = (f"{TRAINING.batch_size / each:,.0f}" for each in (ours, theirs))
                lines.append([str(columns), str(ranks), *rates, f"{theirs / ours:.2f}"])
    print_table(["Id columns", "Ranks", "Ours", "TorchRec", "Ratio"], lines)


if __name__ == "__main__":
    main()
