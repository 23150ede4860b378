"""The settings that several models share: how to read a log, and how to bound the tables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from megatron_dynemb.files import is_url
from megatron_dynemb.recipes.run.settings import RecipeConfig, RecipeError, flag_of, setting

NO_COLUMN = "none"
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_BYTES = {"": 1, "b": 1, "mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}


def column(role: str, remark: str = "", *, since: int = 1) -> Any:
    meaning = f"the column of {role}: a name, or a position from 1{remark}"
    return setting(None, meaning, metavar="COLUMN", since=since, reads_files=True)


@dataclass(frozen=True, kw_only=True)
class LogConfig(RecipeConfig):
    """Which log to read, and how. A resumed run may use another path if the data is the same."""

    data: str | None = setting(
        None,
        "your log, or a folder of logs, in place of the groceries; may be a URL",
        metavar="FILE",
        may_change=True,
    )
    items: str | None = setting(
        None,
        "a file of the items' names and categories",
        metavar="FILE",
        may_change=True,
        reads_files=True,
    )
    user_column: str | None = column("users")
    item_column: str | None = column("items")
    time_column: str | None = column("times", f"; or {NO_COLUMN}, for the file's order")
    basket_column: str | None = column("baskets")
    action_column: str | None = column("actions")
    category_column: str | None = column("categories")
    name_column: str | None = column("names")
    date_order: str | None = setting(
        None, "how to read a date like 01/02/2024", choices=("dmy", "mdy", "ymd"), reads_files=True
    )
    time_unit: str | None = setting(
        None, "of times that are numbers", choices=("days", "s", "ms", "us", "ns"), reads_files=True
    )
    drop_missing: bool = setting(
        False, "leave out rows that lack a user, item, time or basket", reads_files=True
    )
    label_column: str | None = column("labels, such as clicks", since=3)
    positive: str | None = setting(
        None,
        "which labels, or else actions, are positive: a list like buy,cart or a bound like '>=4'",
        metavar="VALUES",
        since=3,
        reads_files=True,
    )
    shape: str | None = setting(
        None,
        "whether a line of text is an event, or a user and that user's items",
        choices=("events", "histories"),
        since=3,
        reads_files=True,
    )
    merge_categories: bool = setting(
        False,
        "those that differ only in letter case, as every new run does",
        since=3,
        is_flag=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in fields(LogConfig):
            if self.data is None and getattr(self, option.name):
                raise RecipeError(f"{flag_of(option.name)} needs --data")
        for name in ("data", "items"):  # A run may resume from another working directory.
            if (path := getattr(self, name)) is not None and not is_url(path):
                object.__setattr__(self, name, os.path.abspath(path))


@dataclass(frozen=True, kw_only=True)
class TableConfig(RecipeConfig):
    """Bounds each table of ids: those of items and users, or that of each id column."""

    capacity: int | None = setting(None, "the most rows of each table of ids", high=2**62, since=3)
    eviction: str | None = setting(
        None,
        "which rows go first: the least used, or with --ttl the longest unused in the data",
        choices=("lfu", "lru"),
        since=3,
    )
    ttl: str | None = setting(
        None,
        "forget an id that the data has not had for this long, such as 12h, 30d or 8w",
        metavar="TIME",
        since=3,
    )
    admission: int | None = setting(
        None, "store an id only once training has used it this often", high=2**24, since=3
    )
    row_dtype: str = setting(
        "float32", "the type of the rows", choices=("float32", "bfloat16", "float16"), since=3
    )
    device_bytes: str | None = setting(
        None,
        "GPU memory for each table of ids on a rank, such as 8GiB; other rows are on the host",
        metavar="SIZE",
        may_change=True,
        since=3,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ttl_seconds == 0:
            raise RecipeError(f"--ttl: expected a second or more, got {self.ttl!r}")
        if self.ttl and self.eviction == "lfu":
            raise RecipeError("--ttl goes by time, so it takes no --eviction lfu")
        _quantity("device_bytes", self.device_bytes, _BYTES, "512MB or 8GiB")

    @property
    def evicts_by_time(self) -> bool:
        return self.eviction == "lru" or self.ttl is not None

    @property
    def ttl_seconds(self) -> int | None:
        return _quantity("ttl", self.ttl, _SECONDS, "90min, 12h, 30d or 8w")

    def check_update_of(self, earlier: RecipeConfig) -> None:
        assert isinstance(earlier, TableConfig)
        if self.evicts_by_time != earlier.evicts_by_time:
            kept = "times" if earlier.evicts_by_time else "counts of uses"
            raise RecipeError(
                f"the earlier run's rows have {kept}, so an update cannot change between "
                "--eviction lfu and --eviction lru or --ttl: train anew"
            )

    def table_options(self, *, of_ids: bool) -> dict[str, Any]:
        """Returns arguments for `de.Table`. A small table, as of categories, gets only the type."""
        import torch

        import megatron_dynemb as de

        dtype = getattr(torch, self.row_dtype)
        if not of_ids:
            return {"storage": de.Storage(dtype=dtype)}
        by_time = de.LRU() if self.ttl_seconds is None else de.TTL(self.ttl_seconds)
        budget = _quantity("device_bytes", self.device_bytes, _BYTES, "")
        return {
            "capacity": self.capacity,
            "eviction": by_time if self.evicts_by_time else de.LFU(),
            "admission": None if self.admission is None else de.MinFrequency(self.admission),
            "storage": de.Storage(dtype=dtype, device_bytes=budget),
        }


def _quantity(name: str, text: str | None, units: Mapping[str, int], examples: str) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-z]*)", text.lower())
    if match is None or match[2] not in units:
        raise RecipeError(f"{flag_of(name)}: expected something like {examples}, got {text!r}")
    return int(float(match[1]) * units[match[2]])
