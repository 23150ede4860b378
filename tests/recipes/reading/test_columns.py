"""Finding columns by their usual names, by given names and by position."""

import pytest

from megatron_dynemb.recipes.logs import Columns, LogError, read_log
from tests.recipes.reading.samples import events, refusal


def test_the_surest_name_wins(file):
    path = file("session_id,User,userId,Product,ASIN,date,ts,rating,Event Type\n" + "1," * 8 + "1")
    found = {"user": "userId", "item": "ASIN", "time": "ts", "action": "Event Type"}
    assert read_log(path).columns == found
    assert read_log(path, Columns(action="rating")).columns["action"] == "rating"
    assert read_log(path, Columns(action="")).actions is None


@pytest.mark.parametrize("content", ["Who,What,When\na,b,5\n", "Title\nWho;What;When\na;b;5\n"])
def test_names_in_any_case_and_positions(file, content):
    assert events(file(content), user="WHO", item="what", time="When") == [("a", "b", 5)]
    assert events(file(content), user=2, item="1", time=3) == [("b", "a", 5)]
    assert events(file(content), user=2, item="who", time=3) == [("b", "a", 5)]


@pytest.mark.parametrize("time", ["86400", "1970-01-02 00:00:00", "Fri Jan 2 1970"])
@pytest.mark.parametrize("title", ["", "Sales\t\t\n"])
def test_the_initial_value_of_a_file_with_no_header_is_an_event(file, time, title):
    path = file(f"{title}a\tb\t{time}\nc\td\t{time}\n")
    assert events(path, user=1, item=2, time=3) == [("a", "b", 86400), ("c", "d", 86400)]


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ("1,2,3,4", {}, "found no user column among '1', '2', '3', '4'"),
        ("user,item,x,y", {}, "found no time column among 'user', 'item', 'x', 'y'"),
        ("user_id,customer_id,item,time", {}, "'user_id' (column 1) or 'customer_id' (column 2)"),
        ("user,item,time,x", {"action": "y"}, "found no column 'y' for the action"),
        ("user,item,time,x", {"category": "y"}, "found no column 'y' for the category"),
        ("user,item,time,x", {"time": 5}, "found no column 5 for the time"),
        ("user,item,time,x", {"time": 0}, "found no column 0 for the time"),
        ("user,item,time,x", {"user": "x", "item": 4}, "three different columns"),
    ],
)
def test_missing_and_ambiguous_columns(file, header, options, message):
    said = refusal(file(f"{header}\n1,2,3,4\n"), **options)
    assert said.startswith("log.csv, line 1: ") and message in said


@pytest.mark.parametrize(
    "options",
    [{"date_order": "DD"}, {"time_unit": "h"}, {"basket": "x", "same_time_is_basket": False}],
)
def test_bad_options(options):
    with pytest.raises(LogError):
        Columns(**options)


@pytest.mark.parametrize(
    "content",
    [
        "user,item,time,order\n1,2,3,4\nNA,,3,4\n1,2,,4\n1,2,3,\\N\n",
        {
            "user": [1, None, 1, 1],
            "item": ["2", None, "2", "2"],
            "time": [3, 3, float("nan"), 3],
            "order": [4, 4, 4, None],
        },
    ],
)
def test_rows_that_lack_a_value_are_dropped_only_on_request(file, content):
    place = "row 2" if isinstance(content, dict) else "line 3"
    assert refusal(file(content)).startswith(f"log.csv, {place}, column 'user': the user is miss")
    log = read_log(file(content), Columns(basket="order", drop_missing=True))
    assert (log.users.tolist(), log.baskets.tolist(), log.dropped) == ([1], [4], 3)
