"""The names and categories of items, from the log's own columns or from a file of items."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.recipes.baskets import Ints, offsets_of
from megatron_dynemb.recipes.logs.catalog import IdMap
from megatron_dynemb.recipes.logs.ids import Codes, TextColumn, keys_of

_NO_CATEGORY = pa.array(["", "(no genres listed)"], pa.large_string())


def text_by_item(
    column: TextColumn, rows: Codes | Ints, count: int, *, check: bool
) -> pa.Array | None:
    """The first text that each of `count` items has in the column, or null.

    `rows` holds each cell's item, or -1. Under `check`, a column that mostly differs between an
    item's events gives None: it is about something else, like the name of a user or of a review.
    """
    distinct, codes = column.finish()
    filled = (codes != pc.index(distinct, "").as_py()) & (rows >= 0)
    if not filled.all():
        rows, codes = rows[filled], codes[filled]
    firsts = np.full(count, len(rows), dtype=np.int64)
    np.minimum.at(firsts, rows, np.arange(len(rows)))
    known = firsts < len(rows)
    chosen = np.zeros(count, dtype=np.int32)
    chosen[known] = codes[firsts[known]]
    if check and 2 * np.count_nonzero(chosen[rows] != codes) > len(rows) - known.sum():
        return None
    return distinct.take(pa.array(chosen, mask=~known))


def split_categories(text: pa.Array, separator: str) -> tuple[pa.LargeListArray, IdMap]:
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
