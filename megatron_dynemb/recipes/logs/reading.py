"""From a path to a `Log`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.logs.catalog import Catalog, IdMap
from megatron_dynemb.recipes.logs.columns import EVENT_ROLES, ITEM_ROLES, Columns, Request
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.files import item_file, log_files, open_file
from megatron_dynemb.recipes.logs.ids import keys_of
from megatron_dynemb.recipes.logs.items import ItemData
from megatron_dynemb.recipes.logs.log import Log
from megatron_dynemb.recipes.logs.scanning import Scan

_USUAL = Columns()


@contextlib.contextmanager
def _arrow_on_malloc() -> Iterator[None]:
    """Arrow's own allocator holds on to hundreds of MB of a large log, even when asked not to."""
    pool = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(pool)


@_arrow_on_malloc()
def read_log(
    path: str | os.PathLike[str],
    columns: Columns = _USUAL,
    *,
    items: str | os.PathLike[str] | None = None,
) -> Log:
    """Read a CSV, TSV or Parquet file, or a folder of them. Raises `LogError`.

    `items` is a file with the names and categories of items. That of MovieLens or RecBole is found
    beside the log.
    """
    paths = log_files(Path(path))
    item_path = item_file(paths[0]) if items is None else Path(items)
    if item_path:
        paths = [file for file in paths if file.resolve() != item_path.resolve()] or paths
    request = _request(columns, with_item_file=item_path is not None)
    files = [open_file(file, request) for file in paths]
    scan = Scan(files, columns)
    if not scan.rows:
        reason = f": all {scan.dropped} rows lack a value" if scan.dropped else ""
        raise LogError(f"{path}: found no events{reason}")

    keys: dict[str, Ints] = {}
    known = {"action": IdMap.empty()}
    with scan.locating():
        _release_memory()
        two_times = columns.time is None and any("date" in file.roles for file in files)
        micros = scan.times.finish(beside_dates=two_times)
        if scan.baskets:
            keys["basket"], scan.baskets = np.concatenate(scan.baskets), []
        for role in (role for role in ("item", "user", "action") if role in scan.text):
            _release_memory()
            distinct, codes = scan.text.pop(role).finish()
            distinct_keys, known[role] = keys_of(role, distinct)
            if role == "item":
                side = ItemData(known[role], columns)
                side.take(scan, distinct_keys, codes)
            keys[role] = distinct_keys[codes]
            del distinct, codes
    _release_memory()
    if item_path and not side.read(item_path, scan.names["item"]) and items is not None:
        raise LogError(
            f"{items}: found no name or category of any item in the log. "
            "Give the name or category column, and check that both files have the same ids"
        )
    return Log(
        users=keys["user"],
        items=keys["item"],
        micros=micros,
        actions=keys.get("action"),
        baskets=keys.get("basket") if columns.same_time_is_basket else np.arange(scan.rows),
        catalog=Catalog(
            users=known["user"],
            items=known["item"],
            actions=known["action"],
            categories=side.categories,
            names=side.names,
            item_categories=side.item_categories,
        ),
        columns={r: name for r, name in scan.names.items() if r not in ITEM_ROLES} | side.found,
        dropped=scan.dropped,
    )


def _release_memory() -> None:
    """malloc keeps the batches that were freed, where the large arrays cannot use them."""
    pa.system_memory_pool().release_unused()


def _request(columns: Columns, *, with_item_file: bool) -> Request:
    """The log must have each column that was given, unless the file of items may have it."""
    wanted = columns.wanted(*EVENT_ROLES, "action", "basket", *ITEM_ROLES)
    elsewhere = [r for r in ITEM_ROLES if with_item_file and isinstance(wanted.get(r), str)]
    required = (r for r in wanted if r in EVENT_ROLES or wanted[r] is not None)
    return Request(wanted, tuple(role for role in required if role not in elsewhere))
