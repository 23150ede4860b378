"""From a column of ids to table keys. Ids are text throughout, so none is ever rounded."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from megatron_dynemb.nn.hashing import hash_keys
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.logs.catalog import IdMap
from megatron_dynemb.recipes.logs.cells import SCIENTIFIC, first, matching, written_out
from megatron_dynemb.recipes.logs.errors import BadValue, shown

Codes = NDArray[np.int32]
_LEAST_MERGE = 1 << 20
_HASHED_AT_ONCE = 1 << 16
_RATING = re.compile(r"[-+]?[0-9]+[.,][0-9]+(e[-+]?[0-9]{1,2})?")
_ROUNDED = "was saved as a floating-point number, which loses digits. Export the column as text"


class TextColumn:
    """Collects a column as 4 bytes a row and one copy of each distinct text."""

    def __init__(self) -> None:
        self._distinct = pa.array([], pa.large_string())
        self._codes: list[Codes] = []
        self._waiting: list[pa.Array] = []
        self._waiting_rows = 0

    def add(self, text: pa.Array) -> None:
        self._waiting.append(text.cast(pa.large_string()))
        self._waiting_rows += len(text)
        # A merge hashes the known texts again. Waiting for as many rows keeps the time linear.
        if self._waiting_rows >= max(_LEAST_MERGE, len(self._distinct)):
            self._merge()

    def _merge(self) -> None:
        # Codes follow first appearance, so the known texts keep theirs.
        encoded = pa.chunked_array([self._distinct, *self._waiting]).dictionary_encode()
        codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
        self._codes.append(codes[len(self._distinct) :].copy())
        self._distinct = encoded.chunks[-1].dictionary
        self._waiting, self._waiting_rows = [], 0

    def finish(self) -> tuple[pa.Array, Codes]:
        """The distinct texts, and each row's position among them. Empties the column."""
        if self._waiting_rows:
            self._merge()
        codes, self._codes = self._codes, []
        return self._distinct, np.concatenate([np.zeros(0, dtype=np.int32), *codes])


def keys_of(role: str, distinct: pa.Array) -> tuple[Ints, IdMap]:
    """The key of each text, and the way back. Refuses two ids with one key."""
    if role == "action":
        ids = _spell_actions(distinct)
    else:
        dotted = matching(distinct, r"-?[0-9]+[.,]0*[1-9][0-9]*").true_count > 0
        ids = _spell_integers(role, distinct, dotted_names=dotted)
    keys = hash_keys(_each(ids)).numpy()
    sorted_keys, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    known = IdMap(sorted_keys, ids.take(firsts))
    if len(sorted_keys) < len(keys):
        owners = known.ids.take(inverse)
        if pc.any(collides := pc.not_equal(ids, owners)).as_py():
            problem = f"has the same 64-bit key as {shown(first(owners, collides))}. Rename one"
            raise BadValue(role, first(distinct, collides), problem)
    return keys, known


def basket_keys(text: pa.Array) -> Ints:
    """The keys of one batch. Baskets are nearly as many as events, so their ids are not kept.

    Nobody is shown them, and a collision would matter only among the baskets of one user.
    """
    encoded = text.dictionary_encode()
    ids = _spell_integers("basket", encoded.dictionary, dotted_names=False)
    return hash_keys(_each(ids)).numpy()[encoded.indices.to_numpy()]


def _each(text: pa.Array) -> Iterator[str]:
    for start in range(0, len(text), _HASHED_AT_ONCE):
        yield from text[start : start + _HASHED_AT_ONCE].to_pylist()


def _spell_integers(role: str, ids: pa.Array, *, dotted_names: bool) -> pa.Array:
    """Turn 7.0 and 1e+05 back into integers, and refuse those that lost digits on the way.

    Among `dotted_names` such as 7.1, 7.0 is one of them and stays. So does 7.000: it may be 7000.
    """
    floats = matching(ids, SCIENTIFIC)
    if not dotted_names:
        floats = pc.or_(floats, matching(ids, r"-?(?:0|[1-9][0-9]*)[.,](?:0|00|0{4,})"))
    spelled = []
    for text in _each(ids.filter(floats)):
        digits = written_out(text) if "+" in text else text.replace(",", ".")
        whole, _, fraction = (digits or "").partition(".")
        if not 0 < len(whole) < 20 or fraction.strip("0") or abs(int(whole)) >= 2**53:
            raise BadValue(role, text, _ROUNDED)
        spelled.append(whole)
    return pc.replace_with_mask(ids, floats, pa.array(spelled, ids.type)) if spelled else ids


def _spell_actions(actions: pa.Array) -> pa.Array:
    """Actions are words and numbers, not ids: Buy is buy, and 4,50 is 4.5."""
    words = (unicodedata.normalize("NFKC", text).casefold() for text in _each(actions))
    spelled = [
        f"{Decimal(word.replace(',', '.')).normalize():f}" if _RATING.fullmatch(word) else word
        for word in words
    ]
    return pa.array(spelled, actions.type)
