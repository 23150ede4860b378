"""Cells as text: decoding them, and the spellings of nothing and of numbers."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

# How databases, pandas, R and spreadsheets write a missing value.
MISSING = ["", *r"NULL null None NA N/A n/a #N/A <NA> NaN nan NaT \N".split()]  # noqa: SIM905
SCIENTIFIC = r"-?[0-9](?:[.,][0-9]+)?[eE]\+[0-9]{1,2}"


def decode(raw: bytes) -> str:
    """UTF-8, or else the Latin-1 of MovieLens 1M and of Windows."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="backslashreplace")


def trimmed(cells: pa.Array) -> pa.Array:
    """Any flat column as text with no space around it."""
    if pa.types.is_floating(cells.type):
        # Arrow would drop the ".0" that marks a number as having been a float.
        distinct = cells.dictionary_encode()
        spelled = [str(value) for value in distinct.dictionary.to_numpy()]
        cells = pa.array(spelled, pa.string()).take(distinct.indices)
    try:
        text = cells.cast(pa.string())
    except pa.ArrowInvalid:
        text = pa.array([decode(raw or b"") for raw in cells.to_pylist()], pa.string())
    return pc.utf8_trim_whitespace(text)


def text_of(cells: pa.Array) -> pa.Array:
    """`trimmed`, with "" for every spelling of a missing value."""
    text = trimmed(cells)
    return pc.if_else(pc.is_in(text, pa.array(MISSING)), "", text).fill_null("")


def matching(text: pa.Array, pattern: str) -> pa.BooleanArray:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def first(cells: pa.Array, where: object) -> str:
    """The first cell that a mask selects, as `text_of` spells it."""
    return text_of(cells.filter(where)[:1])[0].as_py()


def written_out(scientific: str) -> str | None:
    """The digits of a number like 1e+05, or None if some may have been rounded away.

    R writes round numbers this way, and loses nothing. Spreadsheets do so from 12 digits on, and
    keep about 6.
    """
    number = Decimal(scientific.replace(",", "."))
    if abs(number) >= 10**11 and int(number.as_tuple().exponent) > 0:
        return None
    return f"{number:f}"
