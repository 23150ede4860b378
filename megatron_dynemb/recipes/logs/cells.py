"""Converts cells of any type to text, and recognizes missing values and scientific notation."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

# How databases, pandas, R and spreadsheets write a missing value.
MISSING = ["", *r"NULL null None NA N/A n/a #N/A <NA> NaN nan NaT \N".split()]  # noqa: SIM905
SCIENTIFIC = r"-?[0-9](?:[.,][0-9]+)?[eE]\+[0-9]{1,2}"


def decode(raw: bytes) -> str:
    """Decodes UTF-8, or else Windows-1252, which MovieLens 1M and Excel's CSV files use."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="backslashreplace")


def trimmed(cells: pa.Array) -> pa.Array:
    """Converts a column of any scalar type to text, with no space around it."""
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
    """Does what `trimmed` does, and replaces every missing value by ""."""
    text = trimmed(cells)
    return pc.if_else(pc.is_in(text, pa.array(MISSING)), "", text).fill_null("")


def is_list(cells: pa.Array) -> bool:
    return isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def full_match(text: pa.Array, pattern: str) -> pa.BooleanArray:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def first_where(cells: pa.Array, where: object) -> str:
    """Returns the text of the first cell that a mask selects."""
    return text_of(cells.filter(where)[:1])[0].as_py()


def expand_scientific(scientific: str) -> str | None:
    """Turns 1e+05 into 100000. Returns None if digits may have been rounded away.

    R writes round numbers this way, and loses nothing. Spreadsheets do so from 12 digits on, and
    keep about 6.
    """
    number = Decimal(scientific.replace(",", "."))
    if abs(number) >= 10**11 and int(number.as_tuple().exponent) > 0:
        return None
    return f"{number:f}"
