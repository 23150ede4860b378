"""The names and categories of items, from the log's own columns or from a file of items."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.recipes.arrays import Ints, offsets_of
from megatron_dynemb.recipes.logs.catalog import IdMap
from megatron_dynemb.recipes.logs.columns import ITEM_ROLES, Columns, Request
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.files import File, open_file
from megatron_dynemb.recipes.logs.ids import Codes, TextColumn, keys_of
from megatron_dynemb.recipes.logs.scanning import Scan

_NO_CATEGORY = pa.array(["", "(no genres listed)"], pa.large_string())


class ItemData:
    """Has an entry for each of `items.keys`. `found` names the column that each role came from."""

    def __init__(self, items: IdMap, columns: Columns) -> None:
        self._items, self._columns = items, columns
        self.found: dict[str, str] = {}
        self.names = pa.nulls(len(items.keys), pa.large_string())
        self.item_categories, self.categories = _split_categories(self.names, "|")

    def take(self, scan: Scan, keys: Ints, codes: Codes) -> bool:
        """Take a scan's columns, whose rows are about `keys[codes]`. False if they say nothing."""
        taken = False
        for role in (role for role in ITEM_ROLES if role in scan.text):
            rows = self._items.rows(keys).astype(np.int32)[codes]
            check = getattr(self._columns, role) is None
            text = _text_by_item(scan.text.pop(role), rows, len(self.names), check=check)
            if text is None or text.null_count == len(text):
                continue
            taken, self.found[role] = True, scan.names[role]
            if role == "name":
                self.names = text
            else:
                separator = " " if scan.names[role].endswith(":token_seq") else "|"
                self.item_categories, self.categories = _split_categories(text, separator)
        return taken

    def read(self, path: Path, item_column: str) -> bool:
        """Take what a file of items has, over what the log had. False if it says nothing."""
        # Positions, and names that the log has, are about the log.
        wanted = {
            role: column
            for role, column in self._columns.wanted(*ITEM_ROLES).items()
            if column is None or (isinstance(column, str) and role not in self.found)
        }
        if not wanted:
            return False
        scan = Scan([_open(path, item_column, wanted)], replace(self._columns, drop_missing=True))
        if not scan.rows:
            return False
        with scan.locating():
            distinct, codes = scan.text.pop("item").finish()
            return self.take(scan, keys_of("item", distinct)[0], codes)


def _open(path: Path, item_column: str, wanted: dict[str, str | None]) -> File:
    """The items are in the column that is named as in the log, or else has a usual name."""
    required = ("item", *(role for role, column in wanted.items() if column))
    with contextlib.suppress(LogError):
        return open_file(path, Request({"item": item_column, **wanted}, required))
    return open_file(path, Request({"item": None, **wanted}, required))


def _text_by_item(column: TextColumn, rows: Codes, count: int, *, check: bool) -> pa.Array | None:
    """The first text that each of `count` items has in the column, or null.

    `rows` holds each cell's item, or -1. Under `check`, a column that mostly differs between an
    item's events gives None: it is about something else, like the name of a user or of a review.
    """
    distinct, codes = column.finish()
    filled = (codes != pc.index(distinct, "").as_py()) & (rows >= 0)
    if not filled.all():
        rows, codes = rows[filled], codes[filled]
    firsts = np.full(count, len(rows), dtype=np.min_scalar_type(len(rows)))
    np.minimum.at(firsts, rows, np.arange(len(rows), dtype=firsts.dtype))
    known = firsts < len(rows)
    chosen = np.zeros(count, dtype=np.int32)
    chosen[known] = codes[firsts[known]]
    if check and np.count_nonzero(chosen[rows] != codes) > 1 + (len(rows) - known.sum()) // 2:
        return None
    return distinct.take(pa.array(chosen, mask=~known))


def _split_categories(text: pa.Array, separator: str) -> tuple[pa.LargeListArray, IdMap]:
    """Each item's distinct category keys in ascending order, and the categories' ids."""
    lists = pc.split_pattern(text, separator)
    words = pc.utf8_trim_whitespace(lists.flatten())
    real = pc.invert(pc.is_in(words, _NO_CATEGORY))
    encoded = words.filter(real).dictionary_encode()
    keys, known = keys_of("category", encoded.dictionary)
    items = pc.list_parent_indices(lists).filter(real).to_numpy()
    width = max(len(known.keys), 1)
    pairs = np.unique(items * width + known.rows(keys)[encoded.indices.to_numpy()])
    offsets = offsets_of(np.bincount(pairs // width, minlength=len(text)))
    return pa.LargeListArray.from_arrays(offsets, known.keys[pairs % width]), known
