"""Builds a `Log` from a path: first the events, then the items' names and categories."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from megatron_dynemb.files import PathOrUrl
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.disk_arrays import numbered, transformed
from megatron_dynemb.recipes.logs.attributes import ItemAttributes
from megatron_dynemb.recipes.logs.catalog import Catalog, IdMap
from megatron_dynemb.recipes.logs.columns import (
    EVENT_ROLES,
    ITEM_ROLES,
    ColumnRequest,
    Columns,
    is_label_name,
)
from megatron_dynemb.recipes.logs.dates import SECOND
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.formats.downloads import Downloads
from megatron_dynemb.recipes.logs.formats.files import (
    File,
    events_and_items,
    open_file,
)
from megatron_dynemb.recipes.logs.ids import keys_of
from megatron_dynemb.recipes.logs.scanning import Scan

_DEFAULT_COLUMNS = Columns()


@dataclass(frozen=True, kw_only=True)
class Log:
    """Each array has an entry for each event, in the files' order, and maps a temporary file.

    `users`, `items` and `actions` are table keys, which `catalog` turns back into ids.
    """

    users: Ints
    items: Ints
    micros: Ints  # microseconds since 1970, in UTC
    actions: Ints | None
    baskets: Ints | None  # None: a user's events of the same time are one basket
    catalog: Catalog
    columns: dict[str, str]  # the column that was read for each role, such as "user"
    dropped: int  # rows left out under `Columns.drop_missing`
    negatives: int = 0  # rows left out because they are not positive
    matched: int | None = None  # how many of the items the file of items has
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.users)


def during(log: Log, start: int = -(2**63), end: int = 2**63 - 1) -> Log:
    """Keeps the events from the microsecond `start` until before `end`, and the whole catalog."""

    def kept(cells: Ints, micros: Ints) -> Ints:
        return cells[(start <= micros) & (micros < end)]

    arrays = {n: getattr(log, n) for n in ("users", "items", "micros", "actions", "baskets")}
    changes: Any = {n: transformed(kept, a, log.micros) for n, a in arrays.items() if a is not None}
    return replace(log, **changes)


@contextlib.contextmanager
def _system_memory_pool() -> Iterator[None]:
    """Makes Arrow use malloc. Its own allocator keeps hundreds of MB after a large log."""
    pool = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(pool)


@_system_memory_pool()
def read_log(
    path: PathOrUrl,
    columns: Columns = _DEFAULT_COLUMNS,
    *,
    items: PathOrUrl | None = None,
) -> Log:
    """Reads a file of CSV, JSON lines or Parquet, or a folder of them. Raises `LogError`.

    `items` is a file with the names and categories of items. That of MovieLens or RecBole is found
    beside the log. Both may be URLs.
    """
    with Downloads() as downloads:
        return _read(path, columns, items, downloads)


def _read(path: PathOrUrl, columns: Columns, items: PathOrUrl | None, downloads: Downloads) -> Log:
    paths, item_path = events_and_items(path, items)
    request = _event_request(columns, with_item_file=item_path is not None)
    files = [open_file(file, request, downloads) for file in paths]
    _check_times_in_all_or_none(files)
    scan = Scan(files, columns)
    if not scan.rows:
        raise LogError(f"{path}: found no events{_why_no_events(scan)}")

    keys: dict[str, Ints] = {}
    id_maps = {"action": IdMap.empty()}
    with scan.errors_with_location():
        _release_memory()
        micros = _times_of(scan, files, columns)
        if scan.baskets:
            keys["basket"] = scan.baskets.finish()
        for role in (role for role in ("item", "user", "action") if role in scan.text):
            _release_memory()
            distinct, codes = scan.text.pop(role).finish()
            distinct_keys, id_maps[role] = keys_of(role, distinct)
            if role == "item":
                attributes = ItemAttributes(id_maps[role], columns)
                attributes.update(scan, distinct_keys, codes)
            keys[role] = transformed(distinct_keys.take, codes)
            del distinct, codes
    _release_memory()
    if (
        item_path
        and not attributes.update_from_file(item_path, scan.names["item"], downloads)
        and items is not None
    ):
        raise LogError(
            f"{items}: found no name or category of any item in the log. "
            "Give the name or category column, and check that both files have the same ids"
        )
    return Log(
        users=keys["user"],
        items=keys["item"],
        micros=micros,
        actions=keys.get("action"),
        baskets=keys.get("basket") if columns.same_time_is_basket else numbered(scan.rows),
        catalog=attributes.catalog(users=id_maps["user"], actions=id_maps["action"]),
        columns={r: name for r, name in scan.names.items() if r not in ITEM_ROLES}
        | attributes.found,
        dropped=scan.dropped,
        negatives=scan.negatives,
        matched=attributes.matched,
        warnings=_warnings(scan, files),
    )


def _release_memory() -> None:
    """Returns freed batches to the system, since malloc cannot reuse them for large arrays."""
    pa.system_memory_pool().release_unused()


def _event_request(columns: Columns, *, with_item_file: bool) -> ColumnRequest:
    """Requires each column that the user named, except those that the item file may have."""
    wanted = columns.wanted(*EVENT_ROLES, "action", "basket", "label", *ITEM_ROLES)
    elsewhere = [r for r in ITEM_ROLES if with_item_file and isinstance(wanted.get(r), str)]
    required = [r for r in wanted if r in EVENT_ROLES or wanted[r] is not None]
    if columns.positive is not None and not {"label", "action"} & {*required}:
        wanted["action"], required = None, [*required, "action"]
    return ColumnRequest(wanted, tuple(r for r in required if r not in elsewhere), columns.shape)


def _times_of(scan: Scan, files: list[File], columns: Columns) -> Ints:
    """Without a time column, each event comes a second after the one before."""
    if "time" not in scan.names:
        return numbered(scan.rows, SECOND)
    two_times = columns.time is None and any("date" in file.roles for file in files)
    return scan.times.finish(beside_dates=two_times)


def _check_times_in_all_or_none(files: list[File]) -> None:
    by_times = {"time" in file.roles: file.path for file in files if file.roles}
    if len(by_times) > 1:
        raise LogError(f"{by_times[False]}: it has no time column, unlike {by_times[True]}")


def _why_no_events(scan: Scan) -> str:
    if scan.positives and scan.negatives and not scan.dropped:
        return f": none of {scan.negatives} rows is positive. They have {scan.positives.seen()}"
    return f": all {scan.dropped} rows lack a value" if scan.dropped else ""


def _warnings(scan: Scan, files: list[File]) -> tuple[str, ...]:
    if scan.positives:
        return tuple(f"no row has the positive value {each!r}" for each in scan.positives.unseen())
    unread = (name for f in files for at, name in enumerate(f.header) if at not in f.roles.values())
    return tuple(
        f"the column {name!r} looks like a label, but every row counts as an event. "
        "To keep only its positive rows, give it as the label column"
        for name in dict.fromkeys(filter(is_label_name, unread))
    )
