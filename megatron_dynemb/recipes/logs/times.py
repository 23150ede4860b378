"""Converts the time column to microseconds since 1970. `dates` parses the cells that are text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.disk_arrays import Spool, blocks
from megatron_dynemb.recipes.logs.cells import (
    SCIENTIFIC,
    expand_scientific,
    first_where,
    full_match,
    text_of,
)
from megatron_dynemb.recipes.logs.columns import Columns
from megatron_dynemb.recipes.logs.dates import DAY, SECOND, DateColumn
from megatron_dynemb.recipes.logs.errors import BadValue, excerpt

_GROUPED = r"[0-9]{1,3}(?:[,.' \x{a0}\x{202f}][0-9]{3}){2,}"
_NUMBER = rf"[-+]?[0-9]+(?:[.,][0-9]*)?|{SCIENTIFIC}|{_GROUPED}"
_TIME_OF_DAY = r"[0-9]{1,2}:[0-9]{2}[^/]*"

_NANOS = {"days": DAY * 1000, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# From 1973 to 5138, a Unix time's magnitude gives its unit. Smaller numbers count as seconds.
_SIZES = np.array([10**8, 10**11, 10**14, 10**17])
_UNITS = ("s", "s", "ms", "us", "ns")
_DIGITS_OF_DATES = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_SPREADSHEET_1970 = 25_569
_SPREADSHEET_DAYS = range(32_874, 54_789)  # 1990 to 2049


class TimeColumn:
    """Collects batches of times, which may mix numbers and dates.

    The result is known only in `finish`, because a cell such as 01/02/2024 depends on the others.
    """

    def __init__(self, columns: Columns) -> None:
        self._numbers = _NumberColumn(columns.time_unit)
        self._dates = DateColumn(columns.date_order)
        self._is_number = Spool(bool)

    def add(self, cells: pa.Array) -> None:
        """Adds text, numbers or timestamps. None may be missing."""
        if pa.types.is_string(cells.type):
            is_number = np.array(pc.ascii_is_decimal(cells))  # much faster than the pattern
            if not is_number.all():
                is_number = np.array(full_match(cells, _NUMBER))
        else:
            is_number = np.full(len(cells), not pa.types.is_timestamp(cells.type))
        self._is_number.append(is_number)
        for column, mask in ((self._numbers, is_number), (self._dates, ~is_number)):
            if mask.any():
                column.add(cells if mask.all() else cells.filter(mask))

    def finish(self, *, beside_dates: bool) -> Ints:
        """Returns every row's time. `beside_dates` means that the log also has a date column."""
        if not self._dates:
            return self._numbers.finish(beside_dates=beside_dates)
        if not self._numbers:
            return self._dates.finish()
        numbers, dates = self._numbers.finish(beside_dates=True), self._dates.finish()
        times = Spool()
        for (is_number,) in blocks(self._is_number.finish()):
            micros, count = np.empty(len(is_number), dtype=np.int64), is_number.sum()
            micros[is_number], numbers = np.split(numbers, [count])
            micros[~is_number], dates = np.split(dates, [len(micros) - count])
            times.append(micros)
        return times.finish()


def with_dates(times: pa.Array, dates: pa.Array) -> pa.Array:
    """Prefixes the row's date to each time that is only a time of day."""
    text = text_of(times)
    only_clock = full_match(text, _TIME_OF_DAY)
    if not pc.any(only_clock).as_py():
        return times
    return pc.if_else(only_clock, pc.binary_join_element_wise(text_of(dates), text, " "), text)


class _NumberColumn:
    """Reads numbers as Unix times, or as dates like 20240131 if every one of them is a date."""

    def __init__(self, unit: str | None) -> None:
        self._unit = unit
        self._example_of_size: dict[int, str] = {}
        self._as_unix_times = Spool()
        self._as_dates = None if unit else Spool()  # None once that is ruled out

    def __len__(self) -> int:
        return len(self._as_unix_times)

    def add(self, cells: pa.Array) -> None:
        whole, fraction = _whole_and_fraction(cells)
        sizes = np.searchsorted(_SIZES, np.abs(whole), side="right")
        for size in np.flatnonzero(np.bincount(sizes)).tolist():
            self._example_of_size.setdefault(size, first_where(cells, sizes == size))
        units = [self._unit or unit for unit in _UNITS]
        nanos = np.array([_NANOS[unit] for unit in units])[sizes]
        if (huge := np.abs(whole * (nanos / 1000)) >= 2**62).any():
            raise BadValue("time", first_where(cells, huge), "is too large for a time in its unit")
        micros = np.where(nanos > 1, whole * (nanos // 1000), whole // 1000)
        if fraction is not None:
            micros += np.rint(fraction * (nanos // 1000)).astype(np.int64)
        self._as_unix_times.append(micros)
        if self._as_dates is not None and (dates := _as_dates(whole, fraction)) is not None:
            self._as_dates.append(dates)
        else:
            self._as_dates = None

    def finish(self, *, beside_dates: bool) -> Ints:
        if not self._as_dates and not self._unit:
            self._check_one_unit(beside_dates=beside_dates)
        return (self._as_dates or self._as_unix_times).finish()

    def _check_one_unit(self, *, beside_dates: bool) -> None:
        examples = self._example_of_size
        if beside_dates and 0 in examples:
            problem = (
                "is a small number, and the log also has dates. "
                "Write all times in one way, or give the time column or its unit"
            )
            raise BadValue("time", examples[0], problem)
        sizes = sorted(size for size in examples if size > 0)
        if len(sizes) > 1:
            low, high = sizes[0], sizes[-1]
            raise BadValue(
                "time",
                examples[high],
                f"looks like {_UNITS[high]}, but {excerpt(examples[low])} like {_UNITS[low]}. "
                "Write all times in one unit, or give the time unit if they are",
            )


def _whole_and_fraction(cells: pa.Array) -> tuple[Ints, np.ndarray | None]:
    """Splits numbers at the decimal point, since a float64 cannot hold nanoseconds since 1970."""
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy()
        exact = 2**24 if cells.type == pa.float32() else 2**63
        if (bad := ~(np.abs(values) < exact)).any():
            raise BadValue("time", first_where(cells, bad), f"does not fit its type, {cells.type}")
        return np.trunc(values).astype(np.int64), np.modf(values.astype(np.float64))[0]
    try:
        return cells.cast(pa.int64()).to_numpy(), None
    except pa.ArrowInvalid:
        cells = text_of(cells)
    text = pc.if_else(
        full_match(cells, _GROUPED), pc.replace_substring_regex(cells, "[^0-9]", ""), cells
    )
    scientific = full_match(text, SCIENTIFIC)
    spelled = {number: expand_scientific(number) for number in text.filter(scientific).to_pylist()}
    for number, digits in spelled.items():
        if digits is None:
            raise BadValue("time", number, "has lost digits. Export the column as text")
    if spelled:
        written = [spelled[number] for number in text.filter(scientific).to_pylist()]
        text = pc.replace_with_mask(text, scientific, pa.array(written, text.type))
    parts = pc.extract_regex(text, r"^\+?(?P<whole>-?[0-9]+)[.,]?(?P<fraction>[0-9]*)$")
    digits = pc.utf8_lpad(pc.utf8_ltrim(parts.field("whole"), "-"), 20, "0")
    huge = pc.or_(pc.greater(digits, f"{2**63 - 1:020}"), pc.greater(pc.utf8_length(digits), 20))
    if pc.any(huge).as_py():
        raise BadValue("time", first_where(cells, huge), "is too large for a time")
    fraction = pc.binary_join_element_wise("0.", parts.field("fraction"), "").cast(pa.float64())
    sign = np.where(np.array(pc.starts_with(text, "-")), -1, 1)
    return parts.field("whole").cast(pa.int64()).to_numpy(), sign * fraction.to_numpy()


def _as_dates(whole: Ints, fraction: np.ndarray | None) -> Ints | None:
    """Reads 20240131, 20240131235900 or a spreadsheet's 45322.5. Returns None unless all fit."""
    if int(whole.min()) in _SPREADSHEET_DAYS and int(whole.max()) in _SPREADSHEET_DAYS:
        days = whole - _SPREADSHEET_1970 + (0 if fraction is None else fraction)
        return np.rint(days * 86_400).astype(np.int64) * SECOND
    low, high = str(whole.min()), str(whole.max())
    spelling = _DIGITS_OF_DATES.get(len(low))
    if spelling is None or len(high) != len(low) or not "19" <= low <= high < "21":
        return None
    text = pa.array(whole).cast(pa.string())
    dates = pc.strptime(text, spelling, "us", error_is_null=True)
    return None if dates.null_count else dates.cast(pa.int64()).to_numpy()
