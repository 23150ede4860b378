"""What the commands ask of a ranker besides training. See `registry.OnData`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_dynemb.recipes import log_flags
from megatron_dynemb.recipes.arrays import find
from megatron_dynemb.recipes.logs.dates import SECOND
from megatron_dynemb.recipes.ranking.config import RankConfig
from megatron_dynemb.recipes.ranking.data import preparing
from megatron_dynemb.recipes.ranking.evaluation import comparison
from megatron_dynemb.recipes.ranking.evaluation.baselines import Baselines
from megatron_dynemb.recipes.ranking.models.building import name_of
from megatron_dynemb.recipes.ranking.serving import FinishedRanker, logits_of
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.choices import Choices
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.recipe import Evaluation
from megatron_dynemb.recipes.run.settings import RecipeError, RunConfig

_EXAMPLES_FOR_ONE_PASS, _RARE_IDS, _EPOCHS, _SAMPLE = 1_000_000, 0.1, 3.0, 100_000
_STEPS_IN_A_PASS, _SMALLEST_BATCH, _LARGEST_BATCH = 300, 64, 4096


def prepare(config: RunConfig, cache: Cache) -> preparing.Prepared:
    assert isinstance(config.recipe, RankConfig)
    return preparing.prepare(config.recipe, config.training, cache)


def choose(start: RunConfig, given: Mapping[str, Any], cache: Cache) -> tuple[RunConfig, str]:
    assert isinstance(start.recipe, RankConfig)
    prepared, choices = prepare(start, cache), Choices(given)
    count = len(prepared.examples)
    size = 2 ** int(math.log2(np.clip(count / _STEPS_IN_A_PASS, _SMALLEST_BATCH, _LARGEST_BATCH)))
    choices.add(f"There are {count:,} examples", batch_size=size)
    # The last tenth of what training sees stands for what comes after it.
    end = max(int(count * (1 - start.recipe.held_out * start.training.held_out)), 1)
    latest = prepared.examples[end * 9 // 10 : end]
    if (histories := prepared.memory.histories) is not None:
        users_N = latest.users_N[:: len(latest) // _SAMPLE + 1]
        firsts_N = histories.seconds[histories.user_offsets[find(histories.user_keys, users_N)]]
        new = float((firsts_N >= latest[:1].seconds_N).mean())
        reason = f"{new:.0%} of the latest examples are of users who are new"
        choices.add(reason, user_dropout=round(min(new, 0.9), 2))
    sample = prepared.examples[:_SAMPLE]
    ids = sum(len(np.unique(each)) for each in (sample.items_N, *sample.ids_NK.T))
    may_be_one_pass = (given.get("epochs") or 1) <= 1 and not given.get("steps")
    if may_be_one_pass and (count >= _EXAMPLES_FOR_ONE_PASS or ids > _RARE_IDS * len(sample)):
        choices.add("With so many examples or rare ids, a second pass would overfit", order="time")
    if choices.values.get("order") == "time":
        choices.add("A decaying rate would skip the latest examples", lr_decay_style="constant")
    else:
        choices.add("Ids recur often enough for more than one pass", epochs=_EPOCHS)
    return choices.applied_to(start)


def for_update(earlier: RunConfig, folder: RunFolder) -> dict[str, Any]:
    one_pass = {"order": "time", "epochs": 1.0, "lr_decay_style": "constant"}
    return one_pass | {
        "lr_scale": 0.5,
        "windows": RankConfig.windows,
        "held_out": RankConfig.held_out,
    }


def evaluate_split(folder: RunFolder, config: RunConfig, cache: Cache) -> Evaluation:
    run = FinishedRanker(folder)
    later, schema = prepare(config, cache).later, run.memory.schema
    return _evaluate(run, preparing.Table(examples=later, schema=schema, catalog=None, notes=[]))


def evaluate(folder: RunFolder, changes: Mapping[str, Any]) -> tuple[str, Evaluation]:
    run = FinishedRanker(folder)
    config, last = replace(run.config, **changes), run.memory.last_second
    config.check_update_of(run.config)
    table = preparing.read(config, run.memory)
    if known := int(table.examples.micros_N.searchsorted((last + 1) * SECOND)):
        until = f"the run's last, at {log_flags.date_of(last)}"
        if known == len(table.examples):
            raise RecipeError(f"no example of {config.data} is later than {until}")
        notes = [*table.notes, f"Left out are {known:,} examples up to {until}."]
        table = replace(table, examples=table.examples[known:], notes=notes)
    return preparing.describe(config.data, table), _evaluate(run, table)


def _evaluate(run: FinishedRanker, later: preparing.Table) -> Evaluation:
    """The weights stay as they are, and the histories grow as they would in production."""
    memory, examples = preparing.remembering(run.memory, later), later.examples
    model, baselines = run.model(), Baselines(memory)
    model.remember(memory)
    baselines.load(run.folder.export)
    own = name_of(run.config), logits_of(model, examples)
    logits, groups = comparison.with_baselines(*own, baselines, examples), {}
    if run.memory.histories is not None:
        groups["users"] = find(run.memory.histories.user_keys, examples.users_N) >= 0
    if "item" in memory.schema.roles:
        groups["items"] = baselines.has_learned(examples.items_N)
    evaluations = comparison.compare("the later examples", logits, examples, memory.schema)
    for kind, is_known in groups.items():
        for word, which in (("known", is_known), ("new", ~is_known)):
            if which.any():
                what = f"the examples of {word} {kind}"
                evaluations += comparison.compare(what, logits, examples, memory.schema, which)
    return comparison.as_one(evaluations)
