"""Prints the results of docs/ranking.md: both rankers on public data, with no tuning flags.

    python -m tools.bench.ranking FOLDER

The folder has RecBole's ml-100k.inter and ml-100k.item. Other flags go to dynemb train.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from megatron_dynemb.recipes import complete_journey
from megatron_dynemb.recipes.ranking.commands import prepare
from megatron_dynemb.recipes.ranking.evaluation.metrics import auc_terms
from megatron_dynemb.recipes.ranking.serving import FinishedRanker, logits_of
from megatron_dynemb.recipes.registry import CONFIG_CLASSES
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.folder import RunFolder
from tools.bench.daily import dynemb
from tools.bench.traffic_model import print_table

METRICS = ["AUC", "AUC by user", "log loss", "norm. entropy", "calibration"]


def discounts() -> pa.Table:
    """The groceries' purchases, each with whether it had a discount."""
    table = pq.read_table(complete_journey.path_of("transactions"))
    amounts = (table[name] for name in ("retail_disc", "coupon_disc", "coupon_match_disc"))
    labels = np.any([pc.not_equal(each, 0).to_numpy() for each in amounts], 0)
    kept = table.select(["household_id", "product_id", "store_id", "transaction_timestamp"])
    return kept.append_column("discounted", pa.array(labels))


def data_flags(name: str, folder: Path, out: Path) -> list[str]:
    if name == "ml-100k":
        return [f"--data={folder / 'ml-100k.inter'}", "--label-column=rating>=4"]
    pq.write_table(discounts(), path := out / "discounts.parquet")
    items = f"--items={complete_journey.path_of('products')}"
    return [f"--data={path}", "--label-column=discounted", items]


def lead_of(first: Path, second: Path) -> str:
    """The standard error of the difference between two runs' AUCs, on their test split."""
    config, terms = RunFolder(first).read_config(CONFIG_CLASSES), []
    examples = prepare(config, Cache()).examples
    size = int(np.ceil(len(examples) * config.settings()["held_out"]))
    test = examples[-size * config.training.held_out :][:size]
    for run in (first, second):
        logits = logits_of(FinishedRanker(RunFolder(run)).model(), test)
        users = np.unique(test.users_N, return_inverse=True)[1]
        terms.append(auc_terms(logits[:, 0], test.labels_NL[:, 0], users))
    return f"{np.linalg.norm(terms[0] - terms[1]):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--only", nargs="+", choices=(sets := ["ml-100k", "groceries"]), default=sets
    )
    parser.add_argument("--out", type=Path, default=Path("runs/ranking"))
    arguments, flags = parser.parse_known_args()
    if arguments.out.exists():
        raise SystemExit(f"{arguments.out} exists, and resuming its runs would spoil the times")
    arguments.out.mkdir(parents=True)
    for name in arguments.only:
        data, lines, remarks = data_flags(name, arguments.folder, arguments.out), {}, []
        runs = {model: arguments.out / f"{name}-{model}" for model in ("hstu", "dlrm")}
        for model, run in runs.items():
            _, seconds = dynemb(
                "train", f"--model={model}", "--objective=rank", *data, *flags, "--out", run
            )
            result = json.loads((run / "metrics.json").read_text())["result"]
            for who, scores in result["scores"].items():
                cells = [f"{scores[metric]:.4f}" for metric in METRICS]
                cells[0] += f" ± {result['errors'][who]['AUC']:.4f}"
                lines[who] = [who, *cells, f"{seconds:.0f}" * (who.lower() == model)]
            remarks += result["remarks"]
        print_table([name, *METRICS, "Seconds"], [*lines.values()])
        print(*remarks, f"The models' difference in AUC is ±{lead_of(*runs.values())}.", sep="\n")


if __name__ == "__main__":
    main()
