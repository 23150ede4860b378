"""Every spelling of an instant gives the same microseconds, and none is guessed."""

from datetime import UTC, date, datetime, timedelta, timezone

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_dynemb.recipes.logs import Columns, read_log
from megatron_dynemb.recipes.logs.times import TimeColumn
from tests.recipes.reading.samples import SECOND, refusal

MIDNIGHT = 1_706_659_200  # 2024-01-31 in UTC
DAY = 86_400
AFTERNOON = MIDNIGHT + 13 * 3600 + 5 * 60


def tsv_of(cells):
    return "user\titem\ttime\n" + "".join(f"1\t2\t{cell}\n" for cell in cells)


def seconds_in(path, **options):
    return (read_log(path, Columns(**options)).micros / SECOND).tolist()


SPELLINGS = {
    AFTERNOON: "1706706300|1706706300000|1706706300000000|1706706300000000000|1706706300.0"
    "|1,706,706,300|1.7067063e+09|202401311305|20240131130500|45322.54513889"
    "|2024-01-31 13:05|2024-01-31T13:05:00Z|2024-01-31T18:35:00+05:30|2024-01-31 13:05:00 UTC"
    "|2024/1/31 13:05|1/31/24 1:05 PM|31/01/2024 13:05|31.01.2024, 13:05|13:05 31-Jan-2024"
    "|January 31st, 2024 at 1:05\u202fp.m.|Wed, 31 Jan 2024 13:05:00 GMT"
    "|Wed Jan 31 06:05:00 -0700 2024|31/Jan/2024:14:05:00 +0100"
    "|Wed Jan 31 2024 14:05:00 GMT+0100 (Central European Standard Time)",
    AFTERNOON + 0.25: "1706706300250|1706706300,25|2024-01-31 13:05:00.250000001",
    MIDNIGHT: "2024-01-31|20240131|45322|01 31, 2024|31 January 2024|1/31/2024 12:00 AM",
    MIDNIGHT + DAY: "01.02.2024|2024-02-01|1 Feb 2024",
    MIDNIGHT + DAY // 2: "1/31/2024 12:00 PM",
    -1.5: "-1.5|1969-12-31 23:59:58.5",
    7: "7",
}


@pytest.mark.parametrize(
    ("cell", "seconds"), [(c, s) for s, cells in SPELLINGS.items() for c in cells.split("|")]
)
def test_spellings(file, cell, seconds):
    assert seconds_in(file(tsv_of([cell]))) == [seconds]


@given(
    instants=st.lists(st.datetimes(datetime(1971, 1, 1), datetime(2068, 1, 1)), max_size=5),
    day=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y"]),
    clock=st.sampled_from([" %H:%M:%S.%f%z", "T%H:%M:%S,%f %z", " %I:%M:%S.%f %p %z"]),
    quarters=st.integers(-48, 56),
)
def test_what_strftime_writes(instants, day, clock, quarters):
    # Only the last batch settles the order of day and month.
    instants = [instant.replace(tzinfo=UTC) for instant in [*instants, datetime(1999, 1, 20)]]
    zone, column = timezone(timedelta(minutes=15 * quarters)), TimeColumn(Columns())
    for instant in instants:
        column.add(pa.array([instant.astimezone(zone).strftime(day + clock)]))
    since = [instant - datetime.fromtimestamp(0, UTC) for instant in instants]
    assert column.finish(beside_dates=False).tolist() == [t // timedelta.resolution for t in since]


def test_options_settle_what_is_ambiguous(file):
    path = file(tsv_of(["01/02/24"]))
    for order, day in {"dmy": (2024, 2, 1), "mdy": (2024, 1, 2), "ymd": (2001, 2, 24)}.items():
        assert seconds_in(path, date_order=order) == [datetime(*day, tzinfo=UTC).timestamp()]
    assert "is not a date in the order mdy" in refusal(
        file(tsv_of(["31/1/2024"])), date_order="mdy"
    )
    assert seconds_in(file(tsv_of([45322])), time_unit="ms") == [45.322]
    assert seconds_in(file(tsv_of([2.5])), time_unit="days") == [2.5 * DAY]
    assert "too large" in refusal(file(tsv_of([AFTERNOON])), time_unit="days")


def test_numbers_are_dates_only_if_all_are(file):
    file(tsv_of([20240131]), "log/a.tsv")
    assert seconds_in(file(tsv_of([20240199]), "log/b.tsv").parent) == [20240131, 20240199]


def test_numbers_and_dates_in_one_column(file):
    cells = [AFTERNOON, "31/01/2024", "2024-01-31T13:05:00"]
    assert seconds_in(file(tsv_of(cells))) == [AFTERNOON, MIDNIGHT, AFTERNOON]


def test_a_date_and_a_time_of_day_in_two_columns(file):
    assert seconds_in(file("user,item,Date,Time\n1,2,1/31/2024,1:05 PM\n")) == [AFTERNOON]
    path = file("user,item,Date,Time\n1,2,1/31/2024,1305\n")
    assert "'1305' is a small number, and the log also has dates" in refusal(path)
    assert seconds_in(path, time="time") == [1305]


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (["01/01/2024", "01/02/2024"], "could be day first or month first"),
        (["31/01/2024", "01/31/2024"], "has its day and month in another order than '31/01/2024'"),
        ([AFTERNOON, AFTERNOON * 1000], "looks like ms, but '1706706300' like s"),
        (["2024-01-31 13:05+01:00", "2024-01-31 13:05"], "has no time zone"),
        (["2024-01-31", 5], "is a small number"),
        ([AFTERNOON, "1.70671E+12"], "has lost digits"),
        ([AFTERNOON, 2**63], "is too large"),
        (["2024-01-31", "2024-02-30"], "is not a time"),
        (["2024-01-31", "2024-01-31 24:30"], "is not a time"),
        (["2024-01-31", "2024-01-31 13:05 PM"], "is not a time"),
        (["2024-01-31", "2024-01-31 13:05 CST"], "is not a time"),
        (["2024-01-31", "13:05"], "is not a time"),
    ],
)
def test_ambiguous_and_bad_times_name_their_line(file, cells, problem):
    said = refusal(file(tsv_of(cells)))
    assert said.startswith(f"log.csv, line 3, column 'time': '{cells[1]}' {problem}")


@pytest.mark.parametrize(
    ("column", "seconds"),
    [
        (pa.array([AFTERNOON * 10**9 + 1], pa.timestamp("ns", "Asia/Tokyo")), AFTERNOON),
        (pa.array([AFTERNOON * 1000 + 250], pa.timestamp("ms")), AFTERNOON + 0.25),
        (pa.array([AFTERNOON], pa.int32()), AFTERNOON),
        (pa.array([AFTERNOON + 0.25]), AFTERNOON + 0.25),
        (pa.array([date(2024, 1, 31)]), MIDNIGHT),
    ],
)
def test_parquet_types(file, column, seconds):
    assert seconds_in(file({"user": [1], "item": [2], "time": column})) == [seconds]


def test_float32_cannot_hold_an_epoch(file):
    time = pa.array([float(AFTERNOON)], pa.float32())
    assert "row 1, column 'time'" in refusal(file({"user": [1], "item": [2], "time": time}))
