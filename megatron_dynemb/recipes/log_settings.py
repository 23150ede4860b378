"""The settings that say how to read a log, which several models share."""

import os
from dataclasses import dataclass, fields
from typing import Any

from megatron_dynemb.files import is_url
from megatron_dynemb.recipes.run.settings import RecipeConfig, RecipeError, flag_of, setting

NO_COLUMN = "none"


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
