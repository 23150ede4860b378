"""From a path to a `Log`."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from megatron_dynemb.recipes.baskets import Ints
from megatron_dynemb.recipes.logs.catalog import Catalog, IdMap
from megatron_dynemb.recipes.logs.columns import EVENT_ROLES, ITEM_ROLES, Columns, Request
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.files import item_file, log_files, open_file
from megatron_dynemb.recipes.logs.ids import keys_of
from megatron_dynemb.recipes.logs.items import split_categories, text_by_item
from megatron_dynemb.recipes.logs.log import Log
from megatron_dynemb.recipes.logs.scanning import Scan

_USUAL = Columns()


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
        paths = [p for p in paths if p.resolve() != item_path.resolve()] or paths
    wanted = columns.wanted(*EVENT_ROLES, "action", "basket", *ITEM_ROLES)
    given = [role for role, column in wanted.items() if column is not None]
    required = (*EVENT_ROLES, *(r for r in given if not (item_path and r in ITEM_ROLES)))
    request = Request(wanted, tuple(dict.fromkeys(required)))
    scan = Scan([open_file(file, request) for file in paths], columns)
    if not scan.rows:
        reason = f": all {scan.dropped} rows lack a value" if scan.dropped else ""
        raise LogError(f"{path}: found no events{reason}")

    keys: dict[str, Ints] = {}
    known = {"action": IdMap.empty()}
    side = _ItemColumns(columns)
    with scan.locating():
        micros = scan.times.finish()
        for role in ("item", "user", "action", "basket"):
            if role in scan.text:
                distinct, codes = scan.text.pop(role).finish()
                distinct_keys, known[role] = keys_of(role, distinct)
                if role == "item":
                    side.take(scan, known[role], distinct_keys, codes)
                keys[role] = distinct_keys[codes]
                pa.default_memory_pool().release_unused()
    if item_path:
        side.read(item_path, known["item"])
    if not columns.same_time_is_basket:
        keys["basket"] = np.arange(scan.rows)
    count = len(known["item"].keys)
    nothing = pa.nulls(count, pa.large_string())
    item_categories, categories = side.categories or split_categories(nothing, "|")
    return Log(
        users=keys["user"],
        items=keys["item"],
        micros=micros,
        actions=keys.get("action"),
        baskets=keys.get("basket"),
        catalog=Catalog(
            users=known["user"],
            items=known["item"],
            actions=known["action"],
            categories=categories,
            names=nothing if side.names is None else side.names,
            item_categories=item_categories,
        ),
        columns={r: name for r, name in scan.names.items() if r not in ITEM_ROLES} | side.found,
        dropped=scan.dropped,
    )


@dataclass
class _ItemColumns:
    """Names and categories. A file of items supplies what the log does not."""

    columns: Columns
    names: pa.Array | None = None
    categories: tuple[pa.LargeListArray, IdMap] | None = None
    found: dict[str, str] = field(default_factory=dict)

    def take(self, scan: Scan, items: IdMap, keys: Ints, codes: np.ndarray) -> None:
        for role in ITEM_ROLES:
            if role not in scan.text:
                continue
            rows = items.rows(keys).astype(np.int32)[codes]
            check = getattr(self.columns, role) is None
            text = text_by_item(scan.text.pop(role), rows, len(items.keys), check=check)
            if text is None:
                continue
            name = self.found[role] = scan.names[role]
            if role == "name":
                self.names = text
            else:
                self.categories = split_categories(text, " " if name.endswith("_seq") else "|")

    def read(self, path: Path, items: IdMap) -> None:
        wanted = self.columns.wanted(*(role for role in ITEM_ROLES if role not in self.found))
        if not wanted:
            return
        required = ("item", *(role for role, column in wanted.items() if column is not None))
        item = self.columns.wanted("item")["item"]
        try:
            if not isinstance(item, str):
                raise LogError
            file = open_file(path, Request({"item": item} | wanted, required))
        except LogError:
            file = open_file(path, Request({"item": None} | wanted, required))
        scan = Scan([file], replace(self.columns, drop_missing=True))
        if scan.rows:
            with scan.locating():
                distinct, codes = scan.text.pop("item").finish()
                self.take(scan, items, keys_of("item", distinct)[0], codes)
