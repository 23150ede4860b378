"""From a log of one's own to `dynemb recommend`."""

import json
import shutil

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint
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


def test_the_reported_recall_is_that_of_the_exported_model(run):
    reference, recalls = reference_of(run), []
    for user, (*history, last) in SHOP.items():
        if history:
            found = last.actions.keys() & reference.ranking(user, history).keys()
            recalls.append(len(found) / len(last.actions))
    reported = metrics_of(run)["result"]["scores"]["HSTU"]["recall@10"]
    assert reported == pytest.approx(sum(recalls) / len(recalls))


def test_an_unknown_user_or_folder_or_length_is_named(run, tmp_path):
    assert "has no user 'u99'" in refusal_of("recommend", run, "--user", "u99")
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
