"""From a log of one's own to `dynemb recommend`."""

import csv
import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint
from megatron_dynemb.recipes import Recommendation, list_files
from megatron_dynemb.recipes.hstu import batches
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from tests.cli.commands import output_of, refusal_of
from tests.recipes.hstu.reference import Reference, ids_of
from tests.recipes.shop import SMALL, name_of, random_shop, written
from tests.recipes.training import metrics_of

SHOP = random_shop([1, 9, 4, 5, 7] * 4)


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    """Its log is gone, since an export must not need it."""
    data = written(SHOP, tmp_path_factory.mktemp("recommend") / "shop.csv")
    flags = f"--data {data} {SMALL} --steps 6 --tensor-model-parallel-size 2"
    assert train(f"{flags} --out {data.parent}/run").results == [0, 0]
    data.unlink()
    return data.parent / "run"


def reference_of(run, **changes):
    config = HSTUConfig(**json.loads((run / "config.json").read_text())["recipe"] | changes)
    options = {name: {"eviction": de.LFU()} if name == "items" else {} for name in ids_of(SHOP)}
    tables = [de.Table(name, config.dim, **each) for name, each in options.items()]
    de.load(torch.nn.ModuleList(tables), None, run / "checkpoint", dense=False)
    ids = ids_of(SHOP)
    rows = {
        t.name: dict(zip(ids[t.name], t.read(de.hash_keys(ids[t.name])), strict=True))
        for t in tables
    }
    return Reference(config, torch.load(run / "export" / "dense.pt"), rows)


@pytest.mark.parametrize(
    ("user", "flags", "changes"),
    [
        ("u1", "", {}),
        ("u0", "--top-k 3", {"top_k": 3}),
        ("u1", "--exclude-seen --top-k 99", {"exclude_seen": True, "top_k": 99}),
    ],
)
def test_it_prints_the_best_items_by_id_and_name(run, user, flags, changes):
    header, *lines = output_of("recommend", run, "--user", user, *flags.split()).splitlines()
    assert header.split() == ["rank", "score", "item", "name"]
    expected = reference_of(run, **changes).ranking(user, SHOP[user])
    places, scores, items, names = zip(*(line.split(maxsplit=3) for line in lines), strict=True)
    assert (items, names) == (tuple(expected), tuple(map(name_of, expected)))
    assert [*map(float, scores)] == pytest.approx([*expected.values()], abs=6e-4)
    assert places == tuple(str(place + 1) for place in range(len(expected)))


def test_each_of_several_users_gets_a_list(run):
    first, second = (output_of("recommend", run, "--user", user) for user in ("u2", "u1"))
    both = output_of("recommend", run, "--user", "u2", "--user", "u1", "--user", "u2")
    assert both == f"user u2\n{first}\nuser u1\n{second}"


def rows_in(path):
    if path.suffix.lower() == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8") as file:
        return [*(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))]


@pytest.mark.parametrize("name", ["lists.PARQUET", "lists.csv", "lists.jsonl"])
@pytest.mark.parametrize("exclude_seen", [False, True])
def test_everyones_lists_are_written_in_batches(run, name, exclude_seen, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_RANKED_BASKETS", 16)
    monkeypatch.setattr(batches, "_RANKED_USERS", 8)
    flags = "--all", "--out", tmp_path / name, *["--exclude-seen"] * exclude_seen
    assert "lists of 20 users" in output_of("recommend", run, *flags)
    rows, reference = rows_in(tmp_path / name), reference_of(run, exclude_seen=exclude_seen)
    assert [*rows[0]] == ["user", "rank", "item", "score"]
    found = {(r["user"], int(r["rank"]), r["item"]): float(r["score"]) for r in rows}
    expected = {
        (user, rank, item): score
        for user, baskets in SHOP.items()
        for rank, (item, score) in enumerate(reference.ranking(user, baskets).items(), 1)
    }
    assert found == pytest.approx(expected, abs=1e-4) and len(rows) == len(found)


def test_ids_keep_their_text_and_no_spreadsheet_runs_them(tmp_path, capsys):
    ids = ["=1+1", "+a", "-a", "@a", "-12", "007", 'a,"b"\nc', "é"]
    lists = {each: [Recommendation(item=each, name=None, score=0, source="model")] for each in ids}
    for name in ("a.parquet", "a.jsonl", "a.csv"):
        list_files.write_lists([lists], tmp_path / name, with_source=False)
        assert ("got an apostrophe" in capsys.readouterr().err) == (name == "a.csv")
        expected = ["'" * (name == "a.csv" and n < 4) + each for n, each in enumerate(ids)]
        for column in ("user", "item"):
            assert [row[column] for row in rows_in(tmp_path / name)] == expected


def test_a_file_that_cannot_be_written_is_named_and_the_old_one_stays(run, tmp_path):
    assert "--all needs --out" in refusal_of("recommend", run, "--all", status=2)
    assert ".parquet, .csv" in refusal_of("recommend", run, "--all", "--out=a.xlsx", status=2)
    assert "cannot write" in refusal_of("recommend", run, "--all", "--out", tmp_path / "no/a.csv")
    (tmp_path / "a.csv").write_text("old")
    flags = "--histories", run / "config.json", "--out", tmp_path / "a.csv"
    assert "one whole JSON object" in refusal_of("recommend", run, *flags)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_the_reported_recall_is_that_of_the_exported_model(run):
    reference, recalls = reference_of(run), []
    for user, (*history, last) in SHOP.items():
        if history:
            found = last.actions.keys() & reference.ranking(user, history).keys()
            recalls.append(len(found) / len(last.actions))
    reported = metrics_of(run)["result"]["scores"]["HSTU"]["recall@10"]
    assert reported == pytest.approx(sum(recalls) / len(recalls))


def test_an_unknown_folder_or_length_is_named(run, tmp_path):
    assert "has no config.json" in refusal_of("recommend", tmp_path, "--user", "u1")
    assert "--top-k: expected" in refusal_of("recommend", run, "--user=u1", "--top-k=0", status=2)


@pytest.mark.parametrize(
    "name", ["config.json", "export/dense.pt", "export/baskets.npz", "export/catalog.parquet"]
)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file_is_named(run, name, kept, tmp_path):
    file = shutil.copytree(run, tmp_path / "run") / name
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    assert name in refusal_of("recommend", tmp_path / "run", "--user", "u1")


def test_the_movielens_preset_learns_what_follows_a_film(train, tmp_path):
    """Everyone walks a part of one ring and rates it all in one second, so only order helps."""
    films = range(1, 25)
    ratings = [f"{u}::{(u + t) % 24 + 1}::5::978300760\n" for u in films for t in range(6)]
    (tmp_path / "ratings.dat").write_text("".join(ratings))
    (tmp_path / "movies.dat").write_text("".join(f"{f}::Film {f} (1995)::Drama\n" for f in films))
    run = tmp_path / "run"
    flags = "--preset movielens --epochs 25 --batch-size 24 --lr 0.005 --table-lr 0.005"
    train(f"--data {tmp_path}/ratings.dat {flags} --ranks 1 --microbatches 1 --out {run}")
    assert list(Checkpoint(run / "checkpoint").tables) == ["items"]
    assert metrics_of(run)["steps"] == 25
    assert metrics_of(run)["result"]["scores"]["HSTU"]["mrr@10"] == 1
    best = output_of("recommend", run, "--user", "3").splitlines()[1]
    assert best.split(maxsplit=2)[2] == "10    Film 10 (1995)"
