"""Parses dates and times of day that are written as text, in any usual format."""

import contextlib
import re
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.disk_arrays import Spool, transformed
from megatron_dynemb.recipes.logs.cells import first_where
from megatron_dynemb.recipes.logs.columns import DATE_ORDERS
from megatron_dynemb.recipes.logs.errors import BadValue, excerpt

SECOND = 10**6
DAY = 86_400 * SECOND
_MONTHS = "january february march april may june july august september october november december"
_MONTH_OF = {
    name[:letters]: number
    for number, name in enumerate(_MONTHS.split(), start=1)
    for letters in (3, 4, len(name))
}
_FILLER = re.compile(r"(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?|st|nd|rd|th|t|at|of")
_AROUND_CLOCK = (
    r"(?s)^(?P<before>.*?)(?:(?:^|[\s\pZTt:_,@])(?P<h>[0-9]{1,2}):(?P<m>[0-9]{2})"
    r"(?::(?P<s>[0-9]{2})(?:[.,](?P<us>[0-9]{1,6})[0-9]*)?)?(?P<after>.*))?$"
)
_AFTER_CLOCK = re.compile(
    r"\s*(?:(?P<am_pm>[ap])\.?m\b\.?)?\s*(?P<utc>(?:z|utc|gmt)\b)?\s*"
    r"(?:(?P<sign>[+-])(?P<hours>[01]?[0-9]):?(?P<minutes>[0-5][0-9])?(?![0-9]))?"
    r"(?:\s*(?:\(.*\)|\[.*\]))?(?P<rest>.*)",
    re.DOTALL,
)
_EPOCH = date(1970, 1, 1).toordinal()
_NOT_A_TIME = "is not a time. Write it like 2024-01-31 23:59:00+01:00, or as seconds since 1970"
_IN_WORDS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


@dataclass(frozen=True)
class Day:
    """What a cell says apart from the digits of its time of day."""

    days: dict[str, int]  # since 1970, for each date order under which the text is a date
    am_pm: str | None  # "a" or "p"
    offset: int | None  # seconds ahead of UTC


class DateColumn:
    """Collects dates. Arrow parses each time of day, and Python each distinct day."""

    def __init__(self, order: str | None) -> None:
        self._order = order
        # Where an index into `_days` is not -1, the microseconds are only the time of day.
        # `finish` adds the day once it knows the date order.
        self._micros, self._day_numbers = Spool(), Spool(np.int32)
        self._days: list[tuple[Day, str]] = []  # each with the first cell that has it
        self._number_of_day: dict[str, int] = {}
        self._example_of: dict[str, str] = {}  # a time with a "zone", and a "local" one

    def __len__(self) -> int:
        return len(self._micros)

    def add(self, cells: pa.Array) -> None:
        """Adds text or timestamps."""
        # Arrow casts plain ISO 8601 many times faster than `_parse` reads it.
        with contextlib.suppress(pa.ArrowInvalid):
            is_text = pa.types.is_string(cells.type)
            stamps = cells.cast(pa.timestamp("us"), safe=is_text)
            self._micros.append(stamps.cast(pa.int64()).to_numpy())
            self._day_numbers.append(np.full(len(cells), -1))
            if is_text:
                self._example_of.setdefault("local", cells[0].as_py())
            return
        micros, numbers = self._parse(cells)
        self._micros.append(micros)
        self._day_numbers.append(numbers)

    def finish(self) -> Ints:
        """Returns microseconds since 1970, or raises `BadValue` if the column is ambiguous."""
        if len(self._example_of) > 1 and any(day.offset for day, _ in self._days):
            problem = f"has no time zone, unlike {excerpt(self._example_of['zone'])}. Give all one"
            raise BadValue("time", self._example_of["local"], problem)
        order = self._infer_order()
        midnights = np.array([*(day.days[order] * DAY for day, _ in self._days), 0])
        parts = self._micros.finish(), self._day_numbers.finish()
        return transformed(lambda micros, numbers: micros + midnights[numbers], *parts)

    def _parse(self, text: pa.Array) -> tuple[Ints, np.ndarray]:
        """Returns each cell's time of day in UTC, and the index of its day."""
        parts = pc.extract_regex(text, _AROUND_CLOCK)
        numbers, am_pm, offset = self._read_days(text, parts)
        hours, minutes, seconds = (_digits(pc.utf8_lpad(parts.field(f), 1, "0")) for f in "hms")
        bad = (hours > np.where(am_pm != "", 12, 23)) | (minutes > 59) | (seconds > 60)
        if bad.any():
            raise BadValue("time", first_where(text, bad), _NOT_A_TIME)
        hours = np.where(am_pm != "", hours % 12 + 12 * (am_pm == "p"), hours)
        micros = (hours * 3600 + minutes * 60 + seconds - offset) * SECOND
        micros += _digits(pc.utf8_rpad(parts.field("us"), 6, "0"))
        return micros, numbers

    def _read_days(self, text: pa.Array, parts: pa.StructArray) -> tuple[np.ndarray, ...]:
        """Returns each cell's index into `_days`, its AM or PM, and its UTC offset."""
        around = pc.binary_join_element_wise(parts.field("before"), parts.field("after"), "\0")
        encoded = around.dictionary_encode()
        codes = encoded.indices.to_numpy()
        examples = text.take(np.unique(codes, return_index=True)[1]).to_pylist()
        numbers = []
        for spelling, example in zip(encoded.dictionary.to_pylist(), examples, strict=True):
            if spelling not in self._number_of_day:
                before, after = spelling.split("\0", 1)
                day = _parse_day(before, after, self._order)
                if not day.days:
                    order = f"is not a date in the order {self._order}"
                    other = self._order and _parse_day(before, after, None).days
                    raise BadValue("time", example, order if other else _NOT_A_TIME)
                self._example_of.setdefault("local" if day.offset is None else "zone", example)
                self._number_of_day[spelling] = len(self._days)
                self._days.append((day, example))
            numbers.append(self._number_of_day[spelling])
        days = [self._days[number][0] for number in numbers]
        return (
            np.array(numbers, dtype=np.int32)[codes],
            np.array([day.am_pm or "" for day in days])[codes],
            np.array([day.offset or 0 for day in days])[codes],
        )

    def _infer_order(self) -> str:
        """Returns the date order that fits every day of the column."""
        orders, deciding_cell = list(DATE_ORDERS), ""
        for day, example in self._days:
            left = [order for order in orders if order in day.days]
            if not left:
                problem = f"has its day and month in another order than {excerpt(deciding_cell)}"
                raise BadValue("time", example, problem)
            if left != orders:
                orders, deciding_cell = left, example
        for day, example in self._days:
            if len({day.days[order] for order in orders}) > 1:
                readings = " or ".join(_IN_WORDS[order] for order in orders)
                problem = f"could be {readings}. Give the date order: {' or '.join(orders)}"
                raise BadValue("time", example, problem)
        return orders[0]


def _digits(text: pa.Array) -> Ints:
    return text.cast(pa.int64()).to_numpy()


def _parse_day(before: str, after: str, order: str | None) -> Day:
    """Parses the text before and after a time of day. `days` is empty if that is not a date."""
    suffix = _AFTER_CLOCK.fullmatch(after.lower())
    assert suffix is not None
    offset = 0 if suffix["utc"] else None
    if suffix["sign"]:
        offset = int(suffix["hours"]) * 3600 + int(suffix["minutes"] or 0) * 60
        offset *= -1 if suffix["sign"] == "-" else 1
    text = f"{before.lower()} {suffix['rest']}"
    words = [w for w in re.findall(r"[0-9]+|[^\W\d_]+|:", text) if not _FILLER.fullmatch(w)]
    if len(words) == 1 and len(words[0]) == 8:
        words = [words[0][:4], words[0][4:6], words[0][6:]]
    days = {}
    if len(words) == 3:
        dotted = re.search(r"[0-9]\. ?[0-9]+\. ?[0-9]", text) is not None
        for choice in (order,) if order else DATE_ORDERS:
            day = _days_since_1970(words, _order_of(words, choice, dotted and not order))
            if day is not None:
                days[choice] = day
    return Day(days, suffix["am_pm"], offset)


def _order_of(words: list[str], choice: str, dotted: bool) -> str:
    """Returns the order that a long year, a month's name or dots imply, or else `choice`."""
    if words[0].isdigit() and len(words[0]) == 4:
        return "ymd"
    if words[0] in _MONTH_OF:
        return "mdy"
    # No country puts the month first between dots.
    if (words[1] in _MONTH_OF or dotted) and (choice != "ymd" or len(words[2]) == 4):
        return "dmy"
    return choice


def _days_since_1970(words: list[str], order: str) -> int | None:
    part = dict(zip(order, words, strict=True))
    if len(part["y"]) not in (2, 4) or len(part["d"]) > 2:
        return None
    try:
        year = int(part["y"])
        if len(part["y"]) == 2:
            year += 1900 if year >= 69 else 2000  # as POSIX does
        month = _MONTH_OF.get(part["m"]) or int(part["m"])
        return date(year, month, int(part["d"])).toordinal() - _EPOCH
    except (ValueError, OverflowError):
        return None
