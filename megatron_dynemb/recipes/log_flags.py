"""Turns a run's settings into what the reader of logs takes, and checks them against the log."""

import contextlib
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa

from megatron_dynemb.files import locate, stamp_of
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.disk_arrays import blocks, bounds_of
from megatron_dynemb.recipes.log_settings import NO_COLUMN, LogConfig
from megatron_dynemb.recipes.logs import Columns, LogError
from megatron_dynemb.recipes.logs.dates import SECOND
from megatron_dynemb.recipes.logs.errors import BadValue
from megatron_dynemb.recipes.logs.formats.files import errors_with_path, stamps_of
from megatron_dynemb.recipes.logs.times import TimeColumn
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.settings import RecipeError, TrainConfig
from megatron_dynemb.recipes.run.table_settings import TableConfig

_FEWEST_LIVE_EVENTS = 10


@contextlib.contextmanager
def log_errors() -> Iterator[None]:
    try:
        yield
    except LogError as error:
        raise RecipeError(str(error)) from None


def columns_of(config: LogConfig) -> Columns:
    roles = "user", "item", "time", "basket", "action", "category", "name", "label"
    given = {role: getattr(config, f"{role}_column") for role in roles}
    columns: Any = {role: "" if name == NO_COLUMN else name for role, name in given.items()}
    return Columns(
        **columns,
        date_order=config.date_order,
        time_unit=config.time_unit,
        drop_missing=config.drop_missing,
        positive=config.positive,
        shape=config.shape,
        merge_categories=config.merge_categories,
    )


def inputs_of(config: LogConfig, training: TrainConfig) -> list[object]:
    """Returns the settings and the files' stamps that a prepared log depends on."""
    inputs: list[object] = [getattr(config, option.name) for option in fields(LogConfig)]
    with log_errors():
        inputs += [stamps_of(path) for path in (config.data, config.items) if path]
        if training.init_from:
            with errors_with_path(dense := RunFolder(locate(training.init_from)).dense):
                inputs += [str(dense), stamp_of(dense)]
    return [*inputs, training.split_at]


def check_times(config: TableConfig, training: TrainConfig, *, has_times: bool) -> None:
    for flag, value in (("--split-at", training.split_at), ("--ttl", config.ttl)):
        if value and not has_times:
            raise RecipeError(f"{flag} needs a log with times")


def check_clock(config: TableConfig, micros: Ints) -> None:
    """A few events with a date far ahead would make all other rows expire."""
    if config.ttl_seconds is None:
        return
    last = bounds_of(micros)[1] // SECOND
    live = sum(
        int((each // SECOND > last - config.ttl_seconds).sum()) for (each,) in blocks(micros)
    )
    if live < _FEWEST_LIVE_EVENTS <= len(micros) // 10:
        problem = (
            f"only {live} events are within --ttl {config.ttl} of the last, at {date_of(last)}"
        )
        raise RecipeError(f"{problem}, so nearly all rows would expire. Is that date wrong?")


def check_times_alike(run: RunFolder, *, had_times: bool, has_times: bool) -> None:
    if had_times and not has_times:
        raise RecipeError(f"the log of {str(run)!r} had times, and this one has none")
    if has_times and not had_times:
        raise RecipeError(f"the log of {str(run)!r} had no times: pass --time-column {NO_COLUMN}")


def split_time(text: str, config: LogConfig, micros: Ints) -> int:
    """Reads a date as a cell of the log would be read. Some events must lie on each side of it."""
    times = TimeColumn(Columns(date_order=config.date_order, time_unit=config.time_unit))
    try:
        times.add(pa.array([text.strip()]))
        split = int(times.finish(beside_dates=False)[0]) // SECOND * SECOND
    except BadValue as bad:
        raise RecipeError(f"--split-at: {text!r} {bad.problem}") from None
    first, last = bounds_of(micros)
    if not first < split <= last:
        side = "before" if split <= first else "after"
        raise RecipeError(f"--split-at {text} leaves no event {side} it. {period_of(micros)}")
    return split


def period_of(micros: Ints, *, has_times: bool = True) -> str:
    if not has_times:
        return "There are no times, so the order of the files counts"
    first, last = (date_of(each // SECOND) for each in bounds_of(micros))
    return f"The events are from {first} to {last}"


def date_of(second: int) -> str:
    return str(np.datetime64(second, "s")).replace("T", " ") + " UTC"
