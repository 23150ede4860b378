"""An id has one key, whatever else the column holds, and comes back as it was written."""

import uuid
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import megatron_dynemb as de
from megatron_dynemb.recipes.logs import ids, read_log
from tests.recipes.reading.samples import events, refusal


def csv_of(items):
    return "user;item;time\n" + "".join(f"1;{item};5\n" for item in items)


def parquet_of(items):
    return {"user": [1] * len(items), "item": items, "time": [5] * len(items)}


def items_in(path):
    return [item for _, item, _ in events(path)]


def test_ids_stay_apart_and_exact(file):
    items = ["7", "007", str(2**53), str(2**53 + 1), str(2**63), str(2**63 + 1), "12e45", "A", "a"]
    path = file(csv_of(items))
    keys = read_log(path).items.tolist()
    assert keys == de.hash_keys(items).tolist() and len(set(keys)) == len(items)
    assert (keys[0], keys[3]) == (7, 2**53 + 1)
    assert items_in(path) == items


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["7.0", "7", "8,00", "x"], ["7", "7", "8", "x"]),
        (["1e+05", "1.230000000000000000e+02"], ["100000", "123"]),
        (["7.0", "7.1", "7.10"], ["7.0", "7.1", "7.10"]),
        (["1", "1.000"], ["1", "1.000"]),
    ],
)
def test_integers_that_were_saved_as_floats(file, cells, expected):
    assert items_in(file(csv_of(cells))) == expected


@pytest.mark.parametrize("cell", ["1.2e+18", "1,23457E+11", "9007199254740992.0"])
def test_ids_that_lost_digits_are_refused(file, cell):
    said = refusal(file(csv_of(["1", cell])))
    assert said.startswith(f"log.csv, line 3, column 'item': '{cell}' was saved as a floating")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([2**53 + 1, -1]), [2**53 + 1, -1]),
        (pa.array([2**64 - 1, 7], pa.uint64()), [2**64 - 1, 7]),
        (pa.array([7.0, 123456789012345.0]), [7, 123456789012345]),
        (pa.array([Decimal(10**25), Decimal(7)]), [10**25, 7]),
        (pa.array(["007", "é"]).dictionary_encode(), ["007", "é"]),
        (pa.array([b"a"]), ["a"]),
        (pa.array([uuid.UUID(int=5).bytes], pa.uuid()), [uuid.UUID(int=5)]),
    ],
)
def test_parquet_types(file, column, expected):
    assert items_in(file(parquet_of(column))) == [str(item) for item in expected]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array([1.0, 2.0**53]), "log.csv, row 2, column 'item': '9007199254740992.0' was saved"),
        (pa.array([2.0**24], pa.float32()), "log.csv, column 'item' is float32"),
        (pa.array([{"a": 1}]), "log.csv, column 'item' holds struct"),
    ],
)
def test_parquet_types_that_are_no_ids(file, column, message):
    assert refusal(file(parquet_of(column))).startswith(message)


def test_a_column_that_turns_to_strings_keeps_its_integers(file):
    file(parquet_of([7, 8]), "log/a.parquet")
    path = file(csv_of(["8.0", "x", "7"]), "log/b.csv").parent
    assert read_log(path).items.tolist() == [7, 8, 8, de.hash_keys(["x"]).item(), 7]


def test_two_ids_with_one_key_are_refused(file):
    key = de.hash_keys(["abc"]).item()
    said = refusal(file(csv_of(["abc", "x", key])))
    assert said.startswith(f"log.csv, line 4, column 'item': '{key}' has the same 64-bit key as 'a")


def test_one_action_in_several_spellings(file):
    cells = ["4", "4.0", "4,5", "4.50", "4.5e+00", "Buy", "buy", "", "10.0"]
    log = read_log(file("user;item;time;rating\n" + "".join(f"1;2;3;{c}\n" for c in cells)))
    expected = ["4", "4", "4.5", "4.5", "4.5", "buy", "buy", "", "10"]
    assert log.actions.tolist() == de.hash_keys(expected).tolist()
    assert sorted(log.catalog.actions.ids.to_pylist()) == sorted(set(expected))


@given(st.lists(st.lists(st.text("abc", max_size=2), min_size=1)))
def test_texts_keep_their_codes_through_every_merge(batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ids, "_MIN_MERGE_ROWS", 2)
        column = ids.TextColumn()
        for batch in batches:
            column.add(pa.array(batch))
        distinct, codes = column.finish()
    assert distinct.take(codes).to_pylist() == [text for batch in batches for text in batch]
    assert len(distinct) == len(set(distinct.to_pylist()))
