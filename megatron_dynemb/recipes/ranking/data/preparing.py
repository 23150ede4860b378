"""Reads a table of examples once, into files that all ranks map."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_dynemb.files import Location, locate
from megatron_dynemb.recipes import disk_arrays, log_flags, merging
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.log_settings import NO_COLUMN
from megatron_dynemb.recipes.logs import Catalog, LogError
from megatron_dynemb.recipes.logs.attributes import read_items
from megatron_dynemb.recipes.logs.dates import SECOND
from megatron_dynemb.recipes.logs.formats.downloads import Downloads
from megatron_dynemb.recipes.logs.formats.files import events_and_items, open_file
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.ranking.config import RankConfig
from megatron_dynemb.recipes.ranking.data import reading
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.memory import Memory
from megatron_dynemb.recipes.ranking.data.schema import Schema
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.folder import RunFolder, read_json, write_json
from megatron_dynemb.recipes.run.recipe import fingerprint_of
from megatron_dynemb.recipes.run.settings import RecipeError, TrainConfig


@dataclass(frozen=True, kw_only=True)
class Prepared:
    examples: Examples
    """In time order."""
    later: Examples
    """Those from `--split-at` on, which `memory` does not have."""
    memory: Memory
    description: str
    fingerprint: str
    cache: Cache


@dataclass(frozen=True, kw_only=True)
class Table:
    """What has been read, in time order."""

    examples: Examples
    schema: Schema
    catalog: Catalog | None
    notes: list[str]
    as_read: tuple[int, str] = 0, ""
    """See `Memory.last_read`."""


def prepare(config: RankConfig, training: TrainConfig, cache: Cache) -> Prepared:
    """Reads the table only if the cache does not have it yet."""
    kinds = config.number_columns, config.id_columns, config.list_columns, config.ignore_columns
    inputs = log_flags.inputs_of(config, training), kinds
    folder = cache.entry("examples", inputs, functools.partial(_write, config, training))
    examples = Examples(**disk_arrays.map_folder(folder / "examples"))
    summary = read_json(folder / "summary.json")
    split = summary.pop("split")
    return Prepared(
        examples=examples[:split],
        later=examples[split:],
        memory=Memory.load(folder),
        cache=cache.within(folder),
        **summary,
    )


def read(config: RankConfig, earlier: Memory | None = None) -> Table:
    """Reads `--data`. After an earlier run, its columns are that run's."""
    assert config.data is not None
    with log_flags.log_errors(), Downloads() as downloads:
        paths, item_path = events_and_items(config.data, config.items)
        schema = earlier.schema if earlier else _first_schema(paths, config, downloads)
        _check_roles(schema, config)
        request = reading.for_examples(schema, config)
        reader = reading.Reader(schema, log_flags.columns_of(config))
        files = [open_file(path, request, downloads) for path in paths]
        examples = reader.read(files, first_second=earlier.last_second + 1 if earlier else 0)
        if examples is None:
            raise LogError(f"{config.data}: found no examples")
        notes = [f"{reader.dropped:,} rows are left out."] * (reader.dropped > 0)
        notes += [
            f"Warning: no row has the positive value {value!r}."
            for each in reader.positives
            for value in each.unseen()
        ]
        catalog = _catalog(item_path, schema, config)
    if earlier and not earlier.catalog and catalog:
        catalog, notes = None, [*notes, "The run's model has no categories, so these are left out."]
    as_read = 0, ""
    if "time" not in schema.roles:
        as_read = len(examples), _fingerprint(examples)
        examples = _aligned(examples, earlier) if earlier else examples
    return Table(
        examples=examples.in_time_order(),
        schema=schema,
        catalog=catalog,
        notes=notes,
        as_read=as_read,
    )


def describe(name: object, table: Table) -> str:
    examples, schema, catalog = table.examples, table.schema, table.catalog
    positives = np.sum([each.labels_NL.sum(0) for each in examples.in_blocks()], 0)
    counts = (f"{n:,} positive for {e.name}" for n, e in zip(positives, schema.labels, strict=True))
    period = log_flags.period_of(examples.micros_N, has_times="time" in schema.roles)
    lines = [
        f"{name}: {len(examples):,} examples, {', '.join(counts)}",
        schema.in_words(),
        f"{period}.",
    ]
    if catalog is not None:
        matched = sum(
            (catalog.items.rows(each.items_N) >= 0).sum() for each in examples.in_blocks()
        )
        lines.append(f"The file of items has the items of {matched:,} examples.")
    return "\n".join([*lines, *table.notes])


def remembering(earlier: Memory | None, table: Table) -> Memory:
    """Adds the table's events to the earlier histories."""
    examples, histories, catalog = table.examples, None, table.catalog
    if "user" in table.schema.roles:
        histories = Baskets.from_events(
            users=examples.users_N,
            baskets=disk_arrays.numbered(len(examples)),
            seconds=disk_arrays.transformed(lambda micros: micros // SECOND, examples.micros_N),
            items=examples.items_N,
            actions=examples.outcomes_N,
        )
    last = int(examples.micros_N[-1]) // SECOND
    if earlier is None:
        lasts: Any = {"last_second": last, "last_learned": last, "last_read": table.as_read}
        return Memory(schema=table.schema, histories=histories, catalog=catalog, **lasts)
    if histories is not None and earlier.histories is not None:
        histories = merging.merged(Prefixes.whole(earlier.histories), histories).baskets
    if earlier.catalog is not None and catalog is not None:
        with log_flags.log_errors():
            earlier = replace(earlier, catalog=earlier.catalog.merged(catalog))
    last = max(last, earlier.last_second)
    return replace(
        earlier, histories=histories, last_second=last, last_learned=last, last_read=table.as_read
    )


def _write(config: RankConfig, training: TrainConfig, folder: Path) -> None:
    run = RunFolder(locate(training.init_from)) if training.init_from else None
    earlier = Memory.load(run.export) if run else None
    table = read(config, earlier)
    log_flags.check_times(config, training, has_times="time" in table.schema.roles)
    log_flags.check_clock(config, table.examples.micros_N)
    notes, everything = [describe(config.data, table)], table.examples
    if earlier is not None:
        everything = _not_in(earlier, table.examples)
        if not len(everything):
            raise RecipeError(f"{str(run)!r} has all of these examples already")
        notes.append(
            f"Going on from {run}, with the {len(everything):,} examples that are new to it."
        )
        if earlier.last_learned < earlier.last_second < everything[:1].seconds_N[0]:
            notes.append("The examples that it held out are not in this log, and stay unlearned.")
    split = len(everything)
    if training.split_at:
        time = log_flags.split_time(training.split_at, config, everything.micros_N)
        split = int(everything.micros_N.searchsorted(time))
        notes.append(
            f"{len(everything) - split:,} of them, from {training.split_at} on, are the test."
        )
    memory = remembering(earlier, replace(table, examples=everything[:split]))
    memory.save_for_mapping(folder)
    disk_arrays.save_folder(folder / "examples", vars(everything))
    arrays = [
        *vars(everything).values(),
        *(vars(memory.histories).values() if memory.histories else ()),
    ]
    if memory.catalog is not None:
        arrays += memory.catalog.categories_of(memory.catalog.items.keys)
    summary = {"description": "\n".join(notes), "fingerprint": fingerprint_of(*arrays)}
    write_json(folder / "summary.json", summary | {"split": split})


def _not_in(earlier: Memory, examples: Examples) -> Examples:
    """Only a user's history can tell an example that comes late from one that comes again."""

    def is_new(part: Examples) -> np.ndarray:
        is_later = part.seconds_N > earlier.last_learned
        if earlier.histories is None:
            return is_later
        return is_later | ~merging.is_known(
            earlier.histories, part.users_N, part.seconds_N, part.items_N
        )

    return examples.of_parts(part[is_new(part)] for part in examples.in_blocks())


def _aligned(examples: Examples, earlier: Memory) -> Examples:
    """If a log with no times begins with the last one, those examples get their times back."""
    count, fingerprint = earlier.last_read
    if _fingerprint(examples[:count]) != fingerprint:
        return examples
    first = (earlier.last_second + 1 - count) * SECOND
    return replace(examples, micros_N=disk_arrays.numbered(len(examples), SECOND, first))


def _fingerprint(examples: Examples) -> str:
    return fingerprint_of(examples.outcomes_N, examples.users_N, examples.items_N, examples.ids_NK)


def _first_schema(paths: list[Location], config: RankConfig, downloads: Downloads) -> Schema:
    for path in paths:
        file = open_file(path, reading.for_inference(config), downloads)
        if schema := reading.schema_of(file, config):
            return schema
    raise LogError(f"{config.data}: found no examples")


def _check_roles(schema: Schema, config: RankConfig) -> None:
    for role in ("user", "item", "time", "action"):
        flag = getattr(config, f"{role}_column")
        if flag and (flag != NO_COLUMN) != (role in schema.roles):
            has = "a" if role in schema.roles else "no"
            raise LogError(
                f"the run has {has} column of {role}s, and --{role}-column cannot change that"
            )


def _catalog(path: Location | None, schema: Schema, config: RankConfig) -> Catalog | None:
    if config.items and "item" not in schema.roles:
        raise LogError(f"{config.data} has no column of items for --items to describe")
    if config.category_column and path is None:
        raise LogError("for a ranker, --category-column is a column of --items")
    if path is None or "item" not in schema.roles:
        return None
    try:
        columns = replace(log_flags.columns_of(config), item=schema.roles["item"])
        return read_items(path, columns, strict=True)
    except LogError:
        if config.items:
            raise
        return None  # It was only found beside the log, and has no categories.
