"""Whatever happens to a file, its reader gives a `TableError` and nothing else."""

import contextlib
import json
import random
import shutil

import pytest

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint
from megatron_dynemb.checkpoint.dynamicemb import dump_files, importing
from tests.checkpoint.dumps import write_dump
from tests.checkpoint.served import assert_same, rows_of, serve, start, step
from tests.probes import error_of

pytestmark = pytest.mark.timeout(120)


@contextlib.contextmanager
def mutated(folder, draw):
    """Yields a file that has been changed, and whether its size has."""
    file = draw.choice(sorted(p for p in folder.rglob("*") if p.is_file() and p.stat().st_size))
    whole = file.read_bytes()
    at, noise = draw.randrange(len(whole)), draw.randbytes(draw.randint(1, 9))
    flipped = whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]
    inserted, removed = whole[:at] + noise + whole[at:], whole[:at] + whole[at + len(noise) :]
    changed = draw.choice([flipped, flipped, inserted, removed, whole[:at], whole + noise, None])
    file.unlink() if changed is None else file.write_bytes(changed)
    yield file, changed is not flipped
    file.write_bytes(whole)


@pytest.mark.parametrize("kind", ["full", "delta"])
def test_a_damaged_export_is_named_and_changes_nothing(tmp_path, kind):
    model, optimizer = start(capacity=20)
    step(model, optimizer, range(20))
    token = de.export(model, tmp_path / "base")
    step(model, optimizer, range(15, 30))
    de.export(model, tmp_path / kind, since=token if kind == "delta" else None)
    server, draw = serve(tmp_path / "base"), random.Random(0)
    before = rows_of(server)
    for _ in range(150):
        with mutated(tmp_path / kind, draw) as (file, _):
            assert str(file) in error_of(de.load_export, server, tmp_path / kind)
        assert_same(rows_of(server), before)
    de.load_export(server, tmp_path / kind)
    assert_same(rows_of(server), rows_of(model))


def test_a_newer_export_is_refused(tmp_path):
    de.export(start()[0], tmp_path)
    file = tmp_path / "checkpoint.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 2', 1))
    assert "has format version 2" in error_of(serve, tmp_path)


def import_error(dump, target):
    def convert():
        tables = [dump_files.open_table(*item) for item in dump_files.find_tables(dump).items()]
        importing.import_dump(tables, target)

    error = error_of(convert)
    if error is None:
        assert Checkpoint(target).table("items").rows == 20
        shutil.rmtree(target)
    assert list(target.parent.iterdir()) == [dump]
    return error


def test_a_damaged_dump_is_refused_whenever_a_size_shows_it(tmp_path):
    write_dump(tmp_path / "dump")
    draw = random.Random(0)
    for _ in range(150):
        with mutated(tmp_path / "dump", draw) as (file, resized):
            error = import_error(tmp_path / "dump", tmp_path / "out")
        if resized and file.suffix != ".json":
            assert "items_" in error


def test_any_value_of_any_setting_is_imported_or_refused_by_name(tmp_path):
    extras = {"dist_type": "roundrobin", "step_score": 1, "embedding_dim": 3}
    file = (
        write_dump(tmp_path / "dump", embedding_dtype="float32", **extras) / "items_opt_args.json"
    )
    settings = json.loads(file.read_text())
    for name in settings:
        for value in ("text", [1], {}, True, -1, 10**400, float("nan")):
            file.write_text(json.dumps({**settings, name: value}))
            error = import_error(tmp_path / "dump", tmp_path / "out")
            assert str(file) in error and name.rstrip("12") in error
