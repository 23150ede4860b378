"""Converts a column of ids to table keys. Ids are text throughout, so none is ever rounded."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from megatron_dynemb.ops.hashing import hash_keys
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.disk_arrays import Spool
from megatron_dynemb.recipes.logs.catalog import IdMap
from megatron_dynemb.recipes.logs.cells import (
    SCIENTIFIC,
    expand_scientific,
    first_where,
    full_match,
)
from megatron_dynemb.recipes.logs.errors import BadValue, excerpt

Codes = NDArray[np.int32]
_MIN_MERGE_ROWS = 1 << 20
_STRINGS_PER_SLICE = 1 << 16
_RATING = re.compile(r"[-+]?[0-9]+[.,][0-9]+(e[-+]?[0-9]{1,2})?")
_ROUNDED = "was saved as a floating-point number, which loses digits. Export the column as text"


class TextColumn:
    """Collects a column with dictionary encoding: a code on disk for each row, and each text once.

    Arrow alone would keep a dictionary for each batch, which for users is most of the text.
    """

    def __init__(self) -> None:
        self._distinct = pa.array([], pa.large_string())
        self._codes = Spool(np.int32)
        self._pending: list[pa.Array] = []
        self._pending_rows = 0

    def add(self, text: pa.Array) -> None:
        self._pending.append(text.cast(pa.large_string()))
        self._pending_rows += len(text)
        # A merge hashes the known texts again. Waiting for as many rows keeps the time linear.
        if self._pending_rows >= max(_MIN_MERGE_ROWS, len(self._distinct)):
            self._merge()

    def _merge(self) -> None:
        # Codes follow first appearance, so the known texts keep theirs.
        encoded = pa.chunked_array([self._distinct, *self._pending]).dictionary_encode()
        codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
        self._codes.append(codes[len(self._distinct) :])
        self._distinct = encoded.chunks[-1].dictionary
        self._pending, self._pending_rows = [], 0

    def finish(self) -> tuple[pa.Array, Codes]:
        """Returns the distinct texts and each row's index into them."""
        if self._pending_rows:
            self._merge()
        return self._distinct, self._codes.finish()


def keys_of(role: str, distinct: pa.Array) -> tuple[Ints, IdMap]:
    """Returns each text's key, and the map from keys to ids. Refuses two ids with one key."""
    if role == "action":
        ids = pa.array(map(normalize_action, _iter_strings(distinct)), distinct.type)
    else:
        dotted = full_match(distinct, r"-?[0-9]+[.,]0*[1-9][0-9]*").true_count > 0
        ids = _restore_integers(role, distinct, dotted_names=dotted)
    keys = hash_keys(_iter_strings(ids)).numpy()
    sorted_keys, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    known = IdMap(sorted_keys, ids.take(firsts))
    if len(sorted_keys) < len(keys):
        owners = known.ids.take(inverse)
        if pc.any(collides := pc.not_equal(ids, owners)).as_py():
            problem = (
                f"has the same 64-bit key as {excerpt(first_where(owners, collides))}. Rename one"
            )
            raise BadValue(role, first_where(distinct, collides), problem)
    return keys, known


def batch_keys(role: str, text: pa.Array) -> Ints:
    """Returns the keys of one batch of ids that are not kept, so collisions go unnoticed.

    That suits baskets: there are nearly as many as events, and nothing prints them.
    """
    encoded = text.dictionary_encode()
    ids = _restore_integers(role, encoded.dictionary, dotted_names=False)
    return hash_keys(_iter_strings(ids)).numpy()[encoded.indices.to_numpy()]


def _iter_strings(text: pa.Array) -> Iterator[str]:
    for start in range(0, len(text), _STRINGS_PER_SLICE):
        yield from text[start : start + _STRINGS_PER_SLICE].to_pylist()


def _restore_integers(role: str, ids: pa.Array, *, dotted_names: bool) -> pa.Array:
    """Turns 7.0 and 1e+05 back into integers, and refuses those that lost digits on the way.

    `dotted_names` says that the column has ids such as 7.1, and then 7.0 stays as it is.
    7.000 always stays, since it may mean 7000.
    """
    floats = full_match(ids, SCIENTIFIC)
    if not dotted_names:
        floats = pc.or_(floats, full_match(ids, r"-?(?:0|[1-9][0-9]*)[.,](?:0|00|0{4,})"))
    spelled = []
    for text in _iter_strings(ids.filter(floats)):
        digits = expand_scientific(text) if "+" in text else text.replace(",", ".")
        whole, _, fraction = (digits or "").partition(".")
        if not 0 < len(whole) < 20 or fraction.strip("0") or abs(int(whole)) >= 2**53:
            raise BadValue(role, text, _ROUNDED)
        spelled.append(whole)
    return pc.replace_with_mask(ids, floats, pa.array(spelled, ids.type)) if spelled else ids


def normalize_action(text: str) -> str:
    """Gives equal actions the same text: Buy becomes buy, and 4,50 becomes 4.5."""
    word = unicodedata.normalize("NFKC", text).casefold()
    return f"{Decimal(word.replace(',', '.')).normalize():f}" if _RATING.fullmatch(word) else word
