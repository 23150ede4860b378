"""A column of times, in any usual spelling, as microseconds since 1970."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.logs.cells import first, matching, text_of
from megatron_dynemb.recipes.logs.columns import DATE_ORDERS, Columns
from megatron_dynemb.recipes.logs.dates import Day, parse_day
from megatron_dynemb.recipes.logs.epochs import DAY, NUMBER, SECOND, Epochs
from megatron_dynemb.recipes.logs.errors import BadValue, shown

TIME_OF_DAY = r"[0-9]{1,2}:[0-9]{2}[^/]*"
_AROUND_CLOCK = (
    r"(?s)^(?P<before>.*?)(?:(?:^|[\s\pZTt:_,@])(?P<h>[0-9]{1,2}):(?P<m>[0-9]{2})"
    r"(?::(?P<s>[0-9]{2})(?:[.,](?P<us>[0-9]{1,6})[0-9]*)?)?(?P<after>.*))?$"
)
_NOT_A_TIME = "is not a time. Write it like 2024-01-31 23:59:00+01:00, or as seconds since 1970"
_IN_WORDS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


class TimeColumn:
    """What one cell leaves open, such as the order of 01/02/2024, the whole column settles."""

    def __init__(self, columns: Columns) -> None:
        self._order = columns.date_order
        self._epochs = Epochs(columns.time_unit)
        self._has_dates = False
        self._parts: list[Ints] = []
        # Batches of both numbers and dates, whose two halves are final only in `finish`.
        self._mixed: list[tuple[Ints, np.ndarray, Ints, Ints]] = []
        # Times of day, and the number of each one's day, which is added once the order is known.
        self._undated: list[tuple[Ints, np.ndarray]] = []
        self._days: list[tuple[Day, str]] = []
        self._number_of_day: dict[str, int] = {}
        self._example_of: dict[str, str] = {}  # a time with a "zone", and a "local" one

    def add(self, cells: pa.Array) -> None:
        """Take text, numbers or timestamps, of which none is missing."""
        if pa.types.is_timestamp(cells.type):
            self._has_dates = True
            stamps = cells.cast(pa.timestamp("us"), safe=False)
            self._parts.append(stamps.cast(pa.int64()).to_numpy())
        elif pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            self._parts.append(self._epochs.read(cells))
        else:
            self._parts.append(self._read_text(cells))

    def finish(self, *, beside_dates: bool) -> Ints:
        """`beside_dates` says that another column of the log might be the time."""
        self._epochs.finish(beside_dates=beside_dates or self._has_dates)
        if len(self._example_of) > 1 and any(day.offset for day, _ in self._days):
            problem = f"has no time zone, unlike {shown(self._example_of['zone'])}. Give all one"
            raise BadValue("time", self._example_of["local"], problem)
        if self._undated:
            order = self._settled_order()
            days = np.array([day.days[order] * DAY for day, _ in self._days])
            for micros, numbers in self._undated:
                micros += days[numbers]
        for micros, is_number, numbers, dates in self._mixed:
            micros[is_number], micros[~is_number] = numbers, dates
        parts, self._parts, self._undated = self._parts, [], []
        return np.concatenate(parts)

    def _read_text(self, text: pa.Array) -> Ints:
        is_number = np.array(pc.ascii_is_decimal(text))
        if not is_number.all():
            is_number = np.array(matching(text, NUMBER))
        if is_number.all():
            return self._epochs.read(text)
        if not is_number.any():
            return self._read_dates(text)
        micros = np.empty(len(text), dtype=np.int64)
        numbers = self._epochs.read(text.filter(is_number))
        self._mixed.append((micros, is_number, numbers, self._read_dates(text.filter(~is_number))))
        return micros

    def _read_dates(self, text: pa.Array) -> Ints:
        self._has_dates = True
        # Arrow reads plain ISO 8601 many times faster than the general way below.
        with contextlib.suppress(pa.ArrowInvalid):
            micros = text.cast(pa.timestamp("us")).cast(pa.int64()).to_numpy()
            self._example_of.setdefault("local", text[0].as_py())
            return micros
        parts = pc.extract_regex(text, _AROUND_CLOCK)
        numbers, half, offset = self._read_days(text, parts)
        hours, minutes, seconds = (_digits(pc.utf8_lpad(parts.field(f), 1, "0")) for f in "hms")
        bad = (hours > np.where(half != "", 12, 23)) | (minutes > 59) | (seconds > 60)
        if bad.any():
            raise BadValue("time", first(text, bad), _NOT_A_TIME)
        hours = np.where(half != "", hours % 12 + 12 * (half == "p"), hours)
        micros = (hours * 3600 + minutes * 60 + seconds - offset) * SECOND
        micros += _digits(pc.utf8_rpad(parts.field("us"), 6, "0"))
        self._undated.append((micros, numbers))
        return micros

    def _read_days(self, text: pa.Array, parts: pa.StructArray) -> tuple[np.ndarray, ...]:
        """Each cell's day number, half of the day and offset. Python sees only distinct days."""
        around = pc.binary_join_element_wise(parts.field("before"), parts.field("after"), "\0")
        encoded = around.dictionary_encode()
        codes = encoded.indices.to_numpy()
        examples = text.take(np.unique(codes, return_index=True)[1]).to_pylist()
        numbers = []
        for spelling, example in zip(encoded.dictionary.to_pylist(), examples, strict=True):
            if spelling not in self._number_of_day:
                before, after = spelling.split("\0", 1)
                day = parse_day(before, after, self._order)
                if not day.days:
                    order = f"is not a date in the order {self._order}"
                    other = self._order and parse_day(before, after, None).days
                    raise BadValue("time", example, order if other else _NOT_A_TIME)
                self._example_of.setdefault("local" if day.offset is None else "zone", example)
                self._number_of_day[spelling] = len(self._days)
                self._days.append((day, example))
            numbers.append(self._number_of_day[spelling])
        days = [self._days[number][0] for number in numbers]
        return (
            np.array(numbers, dtype=np.int32)[codes],
            np.array([day.half or "" for day in days])[codes],
            np.array([day.offset or 0 for day in days])[codes],
        )

    def _settled_order(self) -> str:
        orders, settler = list(DATE_ORDERS), ""
        for day, example in self._days:
            left = [order for order in orders if order in day.days]
            if not left:
                problem = f"has its day and month in another order than {shown(settler)}"
                raise BadValue("time", example, problem)
            if left != orders:
                orders, settler = left, example
        for day, example in self._days:
            if len({day.days[order] for order in orders}) > 1:
                readings = " or ".join(_IN_WORDS[order] for order in orders)
                problem = f"could be {readings}. Give the date order: {' or '.join(orders)}"
                raise BadValue("time", example, problem)
        return orders[0]


def with_dates(times: pa.Array, dates: pa.Array) -> pa.Array:
    """Put the date before each cell that is only a time of day. Other columns stay as they are."""
    text = text_of(times)
    only_clock = matching(text, TIME_OF_DAY)
    if not pc.any(only_clock).as_py():
        return times
    return pc.if_else(only_clock, pc.binary_join_element_wise(text_of(dates), text, " "), text)


def _digits(text: pa.Array) -> Ints:
    return text.cast(pa.int64()).to_numpy()
