"""Reads a run's log once, into files that all ranks map."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_dynemb.files import locate
from megatron_dynemb.recipes import complete_journey, disk_arrays, log_flags
from megatron_dynemb.recipes.arrays import Ints, find
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.data import Data
from megatron_dynemb.recipes.log_settings import NO_COLUMN
from megatron_dynemb.recipes.logs import Log, read_log
from megatron_dynemb.recipes.logs.dates import SECOND
from megatron_dynemb.recipes.logs.reading import during
from megatron_dynemb.recipes.merging import continuations, merged
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.folder import RunFolder, read_json, write_json
from megatron_dynemb.recipes.run.recipe import fingerprint_of
from megatron_dynemb.recipes.run.settings import RecipeError, TrainConfig


@dataclass(frozen=True, kw_only=True)
class Prepared:
    data: Data
    learned: Ints
    """How many of each user's baskets the run of `--init-from` has learned."""
    later: Data | None
    """The events from `--split-at` on."""
    description: str
    """What was understood, in which the user can see a wrongly guessed column."""
    fingerprint: str
    repeats: float
    cache: Cache
    """For what is counted from this data."""


def prepare(config: HSTUConfig, training: TrainConfig, cache: Cache) -> Prepared:
    """Reads the log only if the cache does not have it yet."""
    inputs = log_flags.inputs_of(config, training), config.task, config.actions, config.categories
    folder = cache.entry("log", inputs, functools.partial(_write, config, training))
    data, arrays = Data.mapped(folder / "data"), disk_arrays.map_folder(folder)
    return Prepared(
        data=data,
        learned=arrays["learned"],
        later=Data.mapped(folder / "later") if training.split_at else None,
        cache=cache.within(folder),
        **read_json(folder / "summary.json"),
    )


def read(config: HSTUConfig) -> Log:
    with log_flags.log_errors():
        if config.data is None:
            return complete_journey.load()
        columns = log_flags.columns_of(config)
        columns = replace(
            columns,
            action=columns.action if config.actions else "",
            category=columns.category if config.categories else "",
            same_time_is_basket=config.task == "next-basket",
        )
        return read_log(config.data, columns, items=config.items)


def read_histories(run: HSTUConfig, path: str, flags: Mapping[str, Any]) -> Log:
    """Reads a log as the run's was read, but for `flags`. The run has the items' attributes."""
    if flags.get("label_column") == NO_COLUMN:
        flags = {"positive": None, **flags}
    config = replace(run, data=path, items=None, name_column=None, category_column=None, **flags)
    return read(config)


def data_of(log: Log) -> Data:
    return Data(baskets=Baskets.from_log(log), catalog=log.catalog, has_times="time" in log.columns)


def describe(name: str, log: Log, data: Data, repeats: float) -> str:
    left_out = {"are not positive": log.negatives, "left out": log.dropped}
    items = np.count_nonzero(Prefixes.whole(data.baskets).item_counts(log.catalog.items.keys))
    lines = [
        f"{name}: {len(log):,} events of {items:,} items, in {data.baskets.num_baskets:,} baskets "
        f"of {data.baskets.num_users:,} users"
        + "".join(f"; {count:,} rows {why}" for why, count in left_out.items() if count),
        "Columns: " + ", ".join(f"{role} = {column}" for role, column in log.columns.items()),
        f"{log_flags.period_of(log.micros, has_times=data.has_times)}. "
        f"{repeats:.1%} of the events repeat an item of their user.",
    ]
    if log.matched is not None:
        listed = len(log.catalog.items.keys)
        lines.append(f"The file of items has {log.matched:,} of the log's {listed:,} items.")
    return "\n".join([*lines, *(f"Warning: {each}." for each in log.warnings)])


def _write(config: HSTUConfig, training: TrainConfig, folder: Path) -> None:
    log, notes = read(config), []
    log_flags.check_times(config, training, has_times="time" in log.columns)
    log_flags.check_clock(config, log.micros)
    split = None
    if training.split_at:
        split = log_flags.split_time(training.split_at, config, log.micros)
        log, later = during(log, end=split), during(log, start=split)
        data_of(later).save_for_mapping(folder / "later")
        notes.append(f"{len(later):,} more events, from {training.split_at} on, are for the test.")
    data = data_of(log)
    repeats = Prefixes.whole(data.baskets).repeats()
    description = describe(config.data or complete_journey.NAME, log, data, repeats)
    learned = np.zeros(data.baskets.num_users, np.int64)
    if training.init_from:
        data, learned, note = _after(RunFolder(locate(training.init_from)), data, split)
        notes.append(note)
    fingerprint = data.fingerprint() + (fingerprint_of(learned) if training.init_from else "")
    data.save_for_mapping(folder / "data")
    disk_arrays.save_folder(folder, {"learned": learned})
    summary = {"fingerprint": fingerprint, "repeats": repeats}
    write_json(folder / "summary.json", summary | {"description": "\n".join([description, *notes])})


def _after(earlier: RunFolder, new: Data, split: int | None) -> tuple[Data, Ints, str]:
    """Returns the run's data with the new, how much of it the run has learned, and a summary."""
    old, run = Data.from_export(earlier.export), earlier.read_config({"hstu": HSTUConfig})
    last = disk_arrays.bounds_of(old.baskets.seconds)[1]
    if split is not None and split <= last * SECOND:
        problem = f"{str(earlier)!r} has events up to {log_flags.date_of(last)}"
        raise RecipeError(f"{problem}, so --split-at must be later")
    new, notes = _in_the_form_of(old, new, earlier)
    learned = Prefixes.whole(old.baskets)
    for _ in range(run.training.never_learned):
        learned = learned.without_last()
    both = merged(learned, new.baskets)
    if not (added := len(new.baskets.items) - both.repeated):
        raise RecipeError(f"{str(earlier)!r} has all of these events already")
    with log_flags.log_errors():
        catalog = old.catalog.merged(new.catalog)
    items = Prefixes.whole(new.baskets).item_counts(new.catalog.items.keys) > 0
    had = Prefixes.whole(old.baskets).item_counts(old.catalog.items.keys) > 0
    new_items = find(old.catalog.items.keys[had], new.catalog.items.keys[items]) < 0
    summary = (
        f"Going on from {earlier}, with {added:,} new events, "
        f"{both.baskets.num_users - old.baskets.num_users:,} new users and "
        f"{new_items.sum():,} new items."
        + (f" It has the other {both.repeated:,} events already." if both.repeated else "")
    )
    data = replace(old, baskets=both.baskets, catalog=catalog)
    return data, both.learned, "\n".join([summary, *notes])


def _in_the_form_of(old: Data, new: Data, run: RunFolder) -> tuple[Data, list[str]]:
    """The model has no table for what the first log lacked, and needs what that had."""
    baskets, catalog, notes = new.baskets, new.catalog, []
    log_flags.check_times_alike(run, had_times=old.has_times, has_times=new.has_times)
    if old.baskets.actions is not None and baskets.actions is None:
        raise RecipeError(f"the log of {str(run)!r} had actions, and this one has none")
    if not old.has_times:
        baskets = continuations(old.baskets, baskets)
        start = disk_arrays.bounds_of(old.baskets.seconds)[1] + 1
        baskets = replace(
            baskets, seconds=disk_arrays.transformed(lambda s: s + start, baskets.seconds)
        )
    if old.baskets.actions is None and baskets.actions is not None:
        baskets = replace(baskets, actions=None)
        notes.append("Its model has no actions, so these are left out.")
    if not len(old.catalog.categories.keys) and len(catalog.categories.keys):
        catalog = catalog.without_categories()
        notes.append("Its model has no categories, so these are left out.")
    return replace(new, baskets=baskets, catalog=catalog), notes
