"""However a table is saved, it gives the events of the clean file, or names the line at fault."""

import bz2
import csv
import gzip
import io

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_dynemb.recipes.logs.formats import lines, text_file
from tests.recipes.reading.samples import events, refusal, written

ROWS = "zoé,007,100\nbob,7,200\nzoé,7,300\n"
CLEAN = "user,item,time\n" + ROWS
EVENTS = [("zoé", "007", 100), ("bob", "7", 200), ("zoé", "7", 300)]
SAME = {
    **{f"separator {s!r}": CLEAN.replace(",", s) for s in ("\t", ";", "|", "::", "\x01", "  ")},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "latin-1")},
    "big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in two members": gzip.compress(CLEAN[:20].encode()) + gzip.compress(CLEAN[20:].encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.strip(),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n \t\n,\n"),
    "many empty lines first": "\n" * 200 + CLEAN,
    "title": 'Sales by user, item and "time\n\nuser item time report\n' + CLEAN,
    "padded title": "Sales,,\n,,\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "quotes after spaces": CLEAN.replace(",7,", ', "7", '),
    "separator ends the rows": "user,item,time\n" + ROWS.replace("\n", ",\n"),
    "separator ends the header": "user,item,time,\n" + ROWS,
    "header repeated": CLEAN.replace("bob", "user,item,time\nbob"),
    "other names": "Customer ID,PRODUCT_ID,TimeStamp\n" + ROWS,
    "other columns": 'x,time,item,user\n"a,\n""b""",100,007,zoé\n5" nail,200,7,bob\n,300,7,zoé',
}


@pytest.mark.parametrize("name", SAME)
def test_same_as_the_clean_file(file, name):
    assert events(file(SAME[name])) == EVENTS


@given(
    ids=st.lists(st.text("ab,;|\t\"' \né:", max_size=6).map("x{}x".format), min_size=1, max_size=8),
    separator=st.sampled_from(",;|\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "latin-1"]),
)
def test_what_the_csv_module_writes(tmp_path_factory, ids, separator, ending, quoting, encoding):
    rows = [(user, ids[-1 - time], time) for time, user in enumerate(ids)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([("user", "item", "time"), *rows])
    path = written(tmp_path_factory.getbasetemp() / "log.csv", text.getvalue().encode(encoding))
    assert events(path) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\nbob,7\n", "log.csv, line 6: expected 3 cells, found 2"),
        ((CLEAN + "zoé,7,1,2").encode("latin-1"), "log.csv, line 5: expected 3 cells, found 4"),
        ("user,item,time\n0,1,2,3\n", "log.csv, line 2: expected 3 cells, found 4"),
        ("1::2::3::4\n\n1::2::3\n1::2::3::4", "log.csv, line 3: expected 4 cells, found 3"),
        ('user,item,time,x\n1,2,3,"a\n1,2,4,b\n', "log.csv, line 2: a quote is not closed"),
        ('user,item,time,x\n1,2,3,"a\n1,2,4,"b\n', "log.csv, line 2: a quote is not closed"),
        (
            'Title\n\nuser,item,time\n"a\nb",2,3\n,,\nuser,item,time\n1,NULL,3\n',
            "log.csv, line 8, column 'item': the item is missing",
        ),
        (CLEAN + ",,9\n", "log.csv, line 5, column 'user': the user is missing"),
        ("user,item,time,x\n1,2,3,a\n,,,b\n", "log.csv, line 3, column 'user'"),
        ("", "log.csv: found no events"),
        ("user,item,time", "log.csv: found no events"),
        (b"PK\x03\x04\x14\0\0\0", "log.csv: this is not CSV, JSON lines or Parquet"),
        ('[{"user": 1, "item": 2, "time": 3}]', "log.csv: this is not CSV, JSON lines or Parquet"),
        (gzip.compress(CLEAN.encode())[:-12], "log.csv: cannot read it"),
        (b"PAR1 cut short", "log.csv: cannot read it"),
    ],
)
def test_faults_name_their_place(file, content, message):
    assert refusal(file(content)).startswith(message)


def test_long_lines_and_late_faults(file, monkeypatch):
    monkeypatch.setattr(text_file, "_BLOCK", 256)
    for module in (text_file, lines):
        monkeypatch.setattr(module, "LONGEST_LINE", 4096)
    head = "user,item,time,x\n" + "".join(f"1,2,{time},\n" for time in range(200))
    content = head + f" \n1,2,200,{'a' * 3000}\n1,2,201,\n"
    assert [time for _, _, time in events(file(content))] == list(range(202))
    assert "line 205, column 'time': 'soon'" in refusal(file(content + "1,2,soon,\n"))
    assert "line 202: it is longer than" in refusal(file(head + "1,2,3," + "a" * 9000))
