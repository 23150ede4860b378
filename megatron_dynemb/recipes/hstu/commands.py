"""What the commands ask of the HSTU retriever besides training. See `registry.OnData`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_dynemb.recipes import log_flags
from megatron_dynemb.recipes.disk_arrays import bounds_of
from megatron_dynemb.recipes.hstu import preparing
from megatron_dynemb.recipes.hstu.choosing import choose, for_update
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.serving import later
from megatron_dynemb.recipes.hstu.serving.lists import Request
from megatron_dynemb.recipes.hstu.serving.run import FinishedRun
from megatron_dynemb.recipes.logs.dates import SECOND
from megatron_dynemb.recipes.logs.reading import during
from megatron_dynemb.recipes.merging import continuations
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.recipe import Evaluation
from megatron_dynemb.recipes.run.settings import RecipeError, RunConfig

__all__ = ["choose", "evaluate", "evaluate_split", "for_update", "prepare"]


def prepare(config: RunConfig, cache: Cache) -> preparing.Prepared:
    assert isinstance(config.recipe, HSTUConfig)
    return preparing.prepare(config.recipe, config.training, cache)


def evaluate_split(folder: RunFolder, config: RunConfig, cache: Cache) -> Evaluation:
    run, events = FinishedRun(folder), prepare(config, cache).later
    assert events is not None
    return later.evaluate(run, events, _request_of(run.config))


def evaluate(folder: RunFolder, changes: Mapping[str, Any]) -> tuple[str, Evaluation]:
    run = FinishedRun(folder)
    config = replace(run.config, **changes)
    log, note = preparing.read(config), ""
    log_flags.check_times_alike(
        folder, had_times=run.data.has_times, has_times="time" in log.columns
    )
    if run.data.has_times:
        end, everything = bounds_of(run.data.baskets.seconds)[1], len(log)
        log, until = during(log, start=(end + 1) * SECOND), log_flags.date_of(end)
        if not len(log):
            raise RecipeError(f"no event of {config.data} is later than the run's last, at {until}")
        if len(log) < everything:
            note = (
                f"\nLeft out are {everything - len(log):,} events up to the run's last, at {until}."
            )
    data = preparing.data_of(log)
    summary = preparing.describe(
        str(config.data), log, data, Prefixes.whole(data.baskets).repeats()
    )
    if not run.data.has_times:
        data = replace(data, baskets=continuations(run.data.baskets, data.baskets))
        if not data.baskets.num_users:
            raise RecipeError(f"the run has all events of {config.data} already")
    return summary + note, later.evaluate(run, data, _request_of(config))


def _request_of(config: HSTUConfig) -> Request:
    return Request(k=config.top_k, exclude_seen=config.exclude_seen)
