"""Maps a log's table keys back to ids, and its items to their names and categories."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from megatron_dynemb.files import PathOrUrl, replacing
from megatron_dynemb.ops.hashing import HASH_VERSION, hash_keys
from megatron_dynemb.recipes.arrays import Ints, find, offsets_of
from megatron_dynemb.recipes.logs.errors import LogError, excerpt
from megatron_dynemb.recipes.logs.formats.downloads import Downloads
from megatron_dynemb.recipes.logs.formats.files import located

_KINDS = ("user", "item", "action", "category")
_ROWS_AT_ONCE = 1 << 20
_METADATA = {b"dynemb_catalog": b"1", b"hash_version": str(HASH_VERSION).encode()}
_SCHEMA = pa.schema(
    {
        "kind": pa.string(),
        "key": pa.int64(),
        "id": pa.large_string(),
        "name": pa.large_string(),
        "categories": pa.large_list(pa.int64()),
    },
    metadata=_METADATA,
)


@dataclass(frozen=True)
class IdMap:
    """Distinct keys in ascending order, and the id that each came from."""

    keys: Ints
    ids: pa.Array

    @classmethod
    def empty(cls) -> "IdMap":
        return cls(np.zeros(0, dtype=np.int64), pa.array([], pa.large_string()))

    def rows(self, keys: Ints) -> Ints:
        """Returns each key's index in `self.keys`, or -1 if it is not there."""
        return find(self.keys, keys)

    def rows_of_ids(self, ids: Sequence[str]) -> Ints:
        """Returns each id's index, or -1. An id that only shares its key with one is not there."""
        rows = self.rows(hash_keys(ids).numpy())
        found = self.ids.take(pa.array(rows, mask=rows < 0))
        is_same = pc.equal(found, pa.array(ids, self.ids.type)).fill_null(False)
        return np.where(np.array(is_same), rows, -1)

    def merged(self, other: "IdMap", kind: str) -> "IdMap":
        if not len(other.keys):
            return self
        both = pa.concat_arrays([self.ids, other.ids])
        keys, firsts = np.unique(np.r_[self.keys, other.keys], return_index=True)
        result = IdMap(keys, both.take(firsts))
        owners = result.ids.take(keys.searchsorted(other.keys))
        if (at := pc.index(pc.equal(owners, other.ids), False).as_py()) >= 0:
            ids = f"{excerpt(owners[at].as_py())} and {excerpt(other.ids[at].as_py())}"
            raise LogError(f"the {kind} ids {ids} have the same 64-bit key. Rename one")
        return result


def spelled_alike(categories: pa.Array) -> pa.Array:
    """Respells each as the first of those that differ from it only in letter case."""
    firsts: dict[str, str] = {}
    words = categories.to_pylist()
    folded = (unicodedata.normalize("NFKC", word).casefold() for word in words)
    return pa.array(map(firsts.setdefault, folded, words), categories.type)


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """Turns keys into ids and back. A run saves it, so that serving does not need the log.

    `names` and `item_categories` have an entry for each of `items.keys`. An unknown name is null.
    """

    users: IdMap
    items: IdMap
    actions: IdMap
    categories: IdMap
    names: pa.Array
    item_categories: pa.LargeListArray

    def user_key(self, text: str) -> int:
        """Returns the key of a user's id. Raises `LogError` if the log has no such user."""
        return _known_key(self.users, "user", text)

    def item_key(self, text: str) -> int:
        return _known_key(self.items, "item", text)

    def user_ids(self, keys: ArrayLike) -> list[str]:
        return self.users.ids.take(_known_rows(self.users, "user", keys)).to_pylist()

    def item_ids(self, keys: ArrayLike) -> list[str]:
        return self.items.ids.take(_known_rows(self.items, "item", keys)).to_pylist()

    def item_names(self, keys: ArrayLike) -> list[str | None]:
        return self.names.take(_known_rows(self.items, "item", keys)).to_pylist()

    def categories_of(self, keys: ArrayLike) -> tuple[Ints, Ints]:
        """Returns the items' category keys, concatenated, and their `len(keys) + 1` offsets."""
        bags = self.item_categories.take(_known_rows(self.items, "item", keys))
        return np.array(bags.flatten()), offsets_of(np.array(bags.value_lengths()))

    def merged(self, newer: "Catalog") -> "Catalog":
        """Has the ids of both. An item's newer name and categories replace its older ones."""
        items, count = self.items.merged(newer.items, "item"), len(self.items.keys)
        categories, bags = self._categories_with(newer)
        old_rows, new_rows = self.items.rows(items.keys), newer.items.rows(items.keys)

        def latest(old: pa.Array, new: pa.Array, is_filled: pa.Array) -> pa.Array:
            takes_new = (old_rows < 0) | np.append(is_filled, False)[new_rows]
            rows = np.where(takes_new, count + new_rows, old_rows)
            return pa.concat_arrays([old, new.cast(old.type)]).take(rows)

        return Catalog(
            users=self.users.merged(newer.users, "user"),
            items=items,
            actions=self.actions.merged(newer.actions, "action"),
            categories=categories,
            names=latest(self.names, newer.names, newer.names.is_valid()),
            item_categories=latest(self.item_categories, bags, pc.greater(bags.value_lengths(), 0)),
        )

    def _categories_with(self, newer: "Catalog") -> tuple[IdMap, pa.LargeListArray]:
        """Returns the categories of both, and the newer items' keys in this catalog's spelling."""
        ours, theirs = self.categories, newer.categories
        ids = spelled_alike(pa.concat_arrays([ours.ids, theirs.ids]))[len(ours.keys) :]
        ids = pc.if_else(ours.rows(theirs.keys) >= 0, theirs.ids, ids)
        keys = hash_keys(ids.to_pylist()).numpy()
        distinct, firsts = np.unique(keys, return_index=True)
        flat, offsets = newer.categories_of(newer.items.keys)
        bags = pa.LargeListArray.from_arrays(offsets, keys[theirs.rows(flat)])
        return ours.merged(IdMap(distinct, ids.take(firsts)), "category"), bags

    def of_items(self, rows: Ints) -> "Catalog":
        """Keeps only the items at these ascending rows, and no users."""
        return replace(
            self,
            users=IdMap.empty(),
            items=IdMap(self.items.keys[rows], self.items.ids.take(rows)),
            names=self.names.take(rows),
            item_categories=self.item_categories.take(rows),
        )

    def without_categories(self) -> "Catalog":
        offsets = np.zeros(len(self.items.keys) + 1, np.int64)
        empty = pa.LargeListArray.from_arrays(offsets, offsets[:0])
        return replace(self, categories=IdMap.empty(), item_categories=empty)

    def save(self, path: PathOrUrl) -> None:
        """Write one Parquet file, whole or not at all."""
        with replacing(located(path)) as draft, pq.ParquetWriter(draft, _SCHEMA) as writer:
            for kind, columns in zip(_KINDS, self._columns(), strict=True):
                for start in range(0, len(columns[0]), _ROWS_AT_ONCE):
                    some = [column[start : start + _ROWS_AT_ONCE] for column in columns]
                    some += [pa.nulls(len(some[0]), f.type) for f in [*_SCHEMA][1 + len(some) :]]
                    writer.write_table(
                        pa.table([pa.repeat(kind, len(some[0])), *some], schema=_SCHEMA)
                    )

    def save_for_mapping(self, path: Path) -> None:
        """Writes one row of Arrow's own format, with a list in place of each array."""
        arrays = [array for columns in self._columns() for array in columns]
        lists = {
            str(at): pa.LargeListArray.from_arrays([0, len(a)], a) for at, a in enumerate(arrays)
        }
        row = pa.record_batch(lists)
        with pa.ipc.new_file(str(path), row.schema) as writer:
            writer.write_batch(row)

    @classmethod
    def mapped(cls, path: Path) -> "Catalog":
        """A process then holds only the parts that it reads."""
        row = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
        arrays = [column.values for column in row.columns]
        return cls._of([arrays[:2], arrays[2:6], arrays[6:8], arrays[8:]])

    def _columns(self) -> list[list[pa.Array]]:
        """Returns for each kind its keys and ids, and for items also names and categories."""
        maps = self.users, self.items, self.actions, self.categories
        columns = [[pa.array(each.keys), each.ids] for each in maps]
        columns[1] += [self.names, self.item_categories]
        return columns

    @classmethod
    def _of(cls, columns: list[list[pa.Array]]) -> "Catalog":
        users, items, actions, categories = (IdMap(c[0].to_numpy(), c[1]) for c in columns)
        return cls(
            users=users,
            items=items,
            actions=actions,
            categories=categories,
            names=columns[1][2],
            item_categories=columns[1][3],
        )

    @classmethod
    def load(cls, path: PathOrUrl) -> "Catalog":
        try:
            with Downloads() as downloads, pq.ParquetFile(downloads.local(located(path))) as file:
                table = file.read()
        except (OSError, pa.ArrowException) as error:
            raise LogError(f"{path}: cannot read the catalog: {error}") from error
        if not _METADATA.items() <= (table.schema.metadata or {}).items():
            raise LogError(f"{path}: this is not a catalog, or a newer release wrote it")
        parts = [table.filter(pc.equal(table["kind"], kind)) for kind in _KINDS]
        return cls._of([[each.combine_chunks() for each in part.columns[1:]] for part in parts])


def _known_key(known: IdMap, kind: str, text: str) -> int:
    [row] = known.rows_of_ids([text.strip()])
    if row < 0:
        examples = ", ".join(map(excerpt, known.ids[:3].to_pylist()))
        raise LogError(f"the log has no {kind} {excerpt(text)}. Its {kind}s include {examples}")
    return int(known.keys[row])


def _known_rows(known: IdMap, kind: str, keys: ArrayLike) -> Ints:
    flat = np.asarray(keys, dtype=np.int64).ravel()
    rows = known.rows(flat)
    if (rows < 0).any():
        raise LogError(f"no {kind} of the log has the key {flat[rows.argmin()]}")
    return rows
