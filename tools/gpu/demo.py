"""The main job: `dynemb train` of each recipe with the tables on the device, then `recommend`."""

import json
import random
from pathlib import Path
from typing import Any

STEPS = 20
"""Of the runs that are compared. Training amplifies rounding: by step 100, two layouts on one CPU
differ by 2e-4 in the loss."""
TOLERANCES = {"loss": 1e-5, "grad_norm": 1e-4}
RECOMMEND = "recommend", "demo", "--user", "900"

_IMPRESSIONS = "impressions.csv"
_RANKER = f"--objective rank --data {_IMPRESSIONS} --microbatches 2"
_RECIPES = {
    "hstu": "--dropout 0",
    "dlrm": "--model dlrm",
    "hstu-rank": _RANKER,
    "dlrm-rank": f"--model dlrm --cross-layers 1 {_RANKER}",
}
_LAYOUTS = {"1-rank": "--ranks 1", "2-ranks": "--ranks 2", "cpu": "--ranks 2 --device cpu"}
_SHORT = "--steps 3 --batch-size 8 --microbatches 2 --dim 4"
_SHORT_OF = {"hstu": "--max-length 4 --negatives 8", "dlrm": "--mlp-width 4 --held-out-days 1"}


def write_impressions(folder: Path) -> None:
    """Writes the rankers' data: even items are clicked more."""
    rng, lines = random.Random(0), ["user,item,time,clicked,price,tags"]
    for second in range(2000):
        item, tags = rng.randrange(100), "|".join(rng.sample("abcde", rng.randrange(3)))
        clicked = int(rng.random() < 0.6 - 0.4 * (item % 2))
        lines.append(f"{rng.randrange(40)},{item},{second},{clicked},{rng.random():.2f},{tags}")
    (folder / _IMPRESSIONS).write_text("\n".join(lines))


def runs(*, short: bool) -> dict[str, list[str]]:
    """The arguments of `dynemb` for each run, by the name of the folder that it writes."""
    flags = {"demo": f"{_SHORT} {_SHORT_OF['hstu']}" if short else ""}
    for recipe, own in _RECIPES.items():
        size = f"{_SHORT} {_SHORT_OF.get(recipe, '')}" if short else f"--steps {STEPS}"
        for name, layout in _LAYOUTS.items():
            flags[f"{recipe}-{name}"] = f"{own} {size} {layout} --log-interval 1"
    # The last --device wins. Without the first, a machine whose GPU has gone would use its CPU.
    return {name: f"train --out {name} --device cuda {f}".split() for name, f in flags.items()}


def measure(folder: Path) -> dict[str, Any]:
    """The demo's scores, and how far each other run is from the CPU's. Unfinished ones are None."""
    found: dict[str, Any] = {"scores": None, "differences": {}}
    if demo := _metrics(folder / "demo"):
        found["scores"] = demo["result"]["scores"]
    for recipe in _RECIPES:
        cpu = _metrics(folder / f"{recipe}-cpu")
        for name in (f"{recipe}-{layout}" for layout in _LAYOUTS if layout != "cpu"):
            ours = _metrics(folder / name)
            found["differences"][name] = ours and cpu and _differences(ours, cpu)
    return found


def problems(measured: dict[str, Any], *, short: bool) -> list[str]:
    """What is wrong with the runs that have finished."""
    found = [
        f"the {quantity} of {name} is {difference:.0e} from the CPU's"
        for name, differences in measured["differences"].items()
        for quantity, difference in (differences or {}).items()
        if not difference <= TOLERANCES[quantity]
    ]
    if measured["scores"] and not short:
        own, *baselines = (scores["hit@10"] for scores in measured["scores"].values())
        if not own > max(baselines):
            found.append(f"the demo's hit@10 is {own:.3f}, and a baseline's {max(baselines):.3f}")
    return found


def _metrics(run: Path) -> dict[str, Any] | None:
    file = run / "metrics.json"
    metrics = json.loads(file.read_bytes()) if file.exists() else None
    return metrics if metrics and metrics["result"] else None


def _differences(ours: dict[str, Any], cpu: dict[str, Any]) -> dict[str, float]:
    """The largest relative ones, over all steps."""
    steps = list(zip(ours["training"], cpu["training"], strict=True))
    return {name: max(abs(a[name] / b[name] - 1) for a, b in steps) for name in TOLERANCES}
