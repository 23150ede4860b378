"""Converts one batch of a column to numbers, or to the keys of ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.logs.cells import first_where, full_match, is_list, text_of
from megatron_dynemb.recipes.logs.errors import BadValue
from megatron_dynemb.recipes.logs.ids import batch_keys

_NUMBER = r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]{1,2})?"
_THOUSANDS_OR_DECIMALS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
# A pattern of numbers that can only have thousands, and the mark between those.
_GROUPED = {
    r"[-+]?[0-9]{1,3}((,[0-9]{3})+\.[0-9]+|(,[0-9]{3}){2,})": ",",
    r"[-+]?[0-9]{1,3}(\.[0-9]{3})+,[0-9]+": r"\.",
    r"[-+]?[0-9]{1,3}([\pZ'][0-9]{3})+([.,][0-9]+)?": r"[\pZ']",
}
_AMOUNT_OR_FAULT = (
    r"-?\p{Sc}\pZ?[0-9.,]+|-?[0-9.,]+(\pZ?[\p{Sc}%]|\pZ\pL{1,4})|#[A-Z/0]+[!?]|(?i:-?inf(inity)?)"
)


def numbers_of(role: str, cells: pa.Array) -> NDArray[np.float64]:
    """Returns `sign(x) * log(1 + |x|)`, which tames counts and prices. An empty cell is NaN."""
    if not pa.types.is_integer(cells.type) and not pa.types.is_floating(cells.type):
        text = _scalar_text(role, cells)
        text = pc.if_else(pc.equal(text, ""), None, text)
        try:
            cells = text.cast(pa.float64())
        except pa.ArrowInvalid:
            text = _without_thousands(text)
            if (bad := pc.invert(full_match(text, _NUMBER))).true_count:
                problem = "is not a number. Leave out any unit, or if the column has ids, say so"
                raise BadValue(role, first_where(text, bad), problem) from None
            if (bad := full_match(text, _THOUSANDS_OR_DECIMALS)).true_count:
                problem = "could have thousands or decimals. Write numbers like 1234.5"
                raise BadValue(role, first_where(text, bad), problem) from None
            cells = pc.replace_substring(text, ",", ".").cast(pa.float64())
        source = text
    else:
        source = cells
    values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if np.isinf(values).any():
        raise BadValue(role, first_where(source, np.isinf(values)), "is not a finite number")
    return np.sign(values) * np.log1p(np.abs(values))


def id_keys(role: str, cells: pa.Array) -> Ints:
    """An empty cell is an id of its own."""
    return batch_keys(role, _scalar_text(role, cells))


def list_keys(role: str, cells: pa.Array, *, by_spaces: bool) -> tuple[Ints, Ints]:
    """Returns the keys of all lists, and their lengths. As text, a list is `a|b` or `[a, b]`."""
    if not is_list(cells):
        text = text_of(cells)
        inner = pc.replace_substring_regex(pc.utf8_slice_codeunits(text, 1, -1), "[\"']", "")
        text = pc.if_else(full_match(text, r"\[.*\]"), pc.replace_substring(inner, ",", "|"), text)
        cells = pc.split_pattern(text, " " if by_spaces else "|")
    ids = _scalar_text(role, cells.flatten())
    is_filled = pc.not_equal(ids, "")
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    owners = np.repeat(np.arange(len(cells)), lengths)[np.array(is_filled, dtype=bool)]
    return batch_keys(role, ids.filter(is_filled)), np.bincount(owners, minlength=len(cells))


def mostly_numbers(text: pa.Array) -> bool:
    """A few other cells among numbers are more likely faults than ids."""
    is_meant_as_one = full_match(_without_thousands(text), f"{_NUMBER}|{_AMOUNT_OR_FAULT}")
    return is_meant_as_one.true_count >= 0.9 * pc.not_equal(text, "").true_count


def has_lists(text: pa.Array) -> bool:
    return pc.match_substring_regex(text, r"\||^\[.*\]$").true_count > 0


def _without_thousands(text: pa.Array) -> pa.Array:
    for pattern, mark in _GROUPED.items():
        if (is_grouped := full_match(text, pattern)).true_count:
            text = pc.if_else(is_grouped, pc.replace_substring_regex(text, mark, ""), text)
    return text


def _scalar_text(role: str, cells: pa.Array) -> pa.Array:
    if pa.types.is_nested(cells.type):
        raise BadValue(role, "", f"holds {cells.type}, and no single values")
    text = text_of(cells)
    is_boolean = pc.is_in(text, pa.array(["True", "False", "TRUE", "FALSE"]))  # Arrow's are lower.
    return pc.if_else(is_boolean, pc.utf8_lower(text), text) if is_boolean.true_count else text
