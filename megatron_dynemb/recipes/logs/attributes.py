"""Collects the names and the categories of items, from a log or from a file of items."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.files import Location, PathOrUrl
from megatron_dynemb.ops.hashing import hash_keys
from megatron_dynemb.recipes.arrays import Ints, offsets_of
from megatron_dynemb.recipes.disk_arrays import blocks
from megatron_dynemb.recipes.logs.catalog import Catalog, IdMap, spelled_alike
from megatron_dynemb.recipes.logs.columns import ITEM_ROLES, ColumnRequest, Columns
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.formats.downloads import Downloads
from megatron_dynemb.recipes.logs.formats.files import File, located, open_file
from megatron_dynemb.recipes.logs.ids import Codes, TextColumn, keys_of
from megatron_dynemb.recipes.logs.scanning import Scan

_NO_CATEGORY = pa.array(["", "(no genres listed)"], pa.large_string())


def read_items(path: PathOrUrl, columns: Columns, *, strict: bool = False) -> Catalog:
    """Reads a file with a row for each item. If `columns` do not fit it, usual names count.

    Args:
        strict: But not for the category.
    """
    with Downloads() as downloads:
        request = ColumnRequest(
            {"item": None, "category": None, "name": None}, ("item", "category")
        )
        try:
            named = replace(request, wanted=columns.wanted("item", *ITEM_ROLES))
            file = open_file(located(path), named, downloads)
        except LogError:
            with_any_item = replace(named, wanted=named.wanted | {"item": None})
            file = open_file(located(path), with_any_item if strict else request, downloads)
        if not (scan := Scan([file], Columns(drop_missing=True))).rows:
            raise LogError(f"{path}: found no items")
        with scan.errors_with_location():
            distinct, codes = scan.text.pop("item").finish()
            keys, items = keys_of("item", distinct)
            attributes = ItemAttributes(items, columns)
            attributes.update(scan, keys, codes)
    return attributes.catalog(users=IdMap.empty(), actions=IdMap.empty())


def catalog_of(ids: Sequence[str], categories: Sequence[Sequence[str]]) -> Catalog:
    """Makes a catalog of items alone, from their ids and their categories."""
    keys, firsts = np.unique(hash_keys(ids).numpy(), return_index=True)
    attributes = ItemAttributes(
        IdMap(keys, pa.array(ids, pa.large_string()).take(firsts)), Columns()
    )
    attributes.set_categories(pa.array(map("|".join, categories), pa.large_string()).take(firsts))
    return attributes.catalog(users=IdMap.empty(), actions=IdMap.empty())


class ItemAttributes:
    """The name and the categories of each of `items.keys`. `found` has their columns' names."""

    def __init__(self, items: IdMap, columns: Columns) -> None:
        self._items, self._columns = items, columns
        self.found: dict[str, str] = {}
        self.names = pa.nulls(len(items.keys), pa.large_string())
        self.set_categories(self.names)
        self.matched: int | None = None
        """How many of the items a file of items has had."""

    def catalog(self, *, users: IdMap, actions: IdMap) -> Catalog:
        return Catalog(
            users=users,
            items=self._items,
            actions=actions,
            categories=self.categories,
            names=self.names,
            item_categories=self.item_categories,
        )

    def update(self, scan: Scan, keys: Ints, codes: Codes) -> bool:
        """Takes names and categories from a scan, and returns whether it had any.

        Row `i` of the scan describes the item `keys[codes[i]]`.
        """
        updated, rows = False, self._items.rows(keys)
        for role in (role for role in ITEM_ROLES if role in scan.text):
            check = getattr(self._columns, role) is None
            column = scan.text.pop(role)
            text = _first_text_per_item(column, rows, codes, len(self.names), check=check)
            if text is None or text.null_count == len(text):
                continue
            updated, self.found[role] = True, scan.names[role]
            if role == "name":
                self.names = text
            else:
                self.set_categories(text, " " if scan.names[role].endswith(":token_seq") else "|")
        return updated

    def set_categories(self, text: pa.Array, separator: str = "|") -> None:
        merge = self._columns.merge_categories
        self.item_categories, self.categories = _split_categories(text, separator, merge=merge)

    def update_from_file(self, path: Location, item_column: str, downloads: Downloads) -> bool:
        """Replaces the log's values by an item file's, and returns whether it had any."""
        # A column given by position, or by a name that the log has, refers to the log.
        wanted = {
            role: column
            for role, column in self._columns.wanted(*ITEM_ROLES).items()
            if column is None or (isinstance(column, str) and role not in self.found)
        }
        if not wanted:
            return False
        scan = Scan(
            [_open_item_file(path, item_column, wanted, downloads)],
            replace(self._columns, drop_missing=True, positive=None),
        )
        if not scan.rows:
            return False
        with scan.errors_with_location():
            distinct, codes = scan.text.pop("item").finish()
            keys, its_items = keys_of("item", distinct)
            self.matched = int((self._items.rows(its_items.keys) >= 0).sum())
            return self.update(scan, keys, codes)


def _open_item_file(
    path: Location, item_column: str, wanted: dict[str, str | None], downloads: Downloads
) -> File:
    """Looks for the item column under its name in the log, and then under the usual names."""
    required = ("item", *(role for role, column in wanted.items() if column))
    with contextlib.suppress(LogError):
        return open_file(path, ColumnRequest({"item": item_column, **wanted}, required), downloads)
    return open_file(path, ColumnRequest({"item": None, **wanted}, required), downloads)


def _first_text_per_item(
    column: TextColumn, rows: Ints, item_codes: Codes, count: int, *, check: bool
) -> pa.Array | None:
    """Returns the first text that each of `count` items has in the column, or null.

    `rows[item_codes]` is each cell's item, or -1. With `check`, returns None if the text mostly
    differs between an item's events: such a column describes something else, like a review.
    """
    distinct, text_codes = column.finish()
    empty, chosen = pc.index(distinct, "").as_py(), np.full(count, -1, dtype=np.int32)
    cells = differing = 0
    for items, texts in blocks(item_codes, text_codes):
        items = rows[items]
        filled = (texts != empty) & (items >= 0)
        items, texts = items[filled], texts[filled]
        is_open = chosen[items] < 0
        opened, firsts = np.unique(items[is_open], return_index=True)
        chosen[opened] = texts[is_open][firsts]
        cells, differing = cells + len(items), differing + int((chosen[items] != texts).sum())
    if check and differing > 1 + (cells - (chosen >= 0).sum()) // 2:
        return None
    return distinct.take(pa.array(chosen, mask=chosen < 0))


def _split_categories(
    text: pa.Array, separator: str, *, merge: bool
) -> tuple[pa.LargeListArray, IdMap]:
    """Returns each item's distinct category keys in ascending order, and the categories' ids."""
    lists = pc.split_pattern(text, separator)
    words = pc.utf8_trim_whitespace(lists.flatten())
    real = pc.invert(pc.is_in(words, _NO_CATEGORY))
    encoded = words.filter(real).dictionary_encode()
    keys, known = keys_of(
        "category", spelled_alike(encoded.dictionary) if merge else encoded.dictionary
    )
    items = pc.list_parent_indices(lists).filter(real).to_numpy()
    width = max(len(known.keys), 1)
    pairs = np.unique(items * width + known.rows(keys)[encoded.indices.to_numpy()])
    offsets = offsets_of(np.bincount(pairs // width, minlength=len(text)))
    return pa.LargeListArray.from_arrays(offsets, known.keys[pairs % width]), known
