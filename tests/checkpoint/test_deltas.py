"""A base and its deltas equal a full export, whatever happened in between."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import megatron_dynemb as de
from megatron_dynemb.checkpoint.exports.export_format import Export
from megatron_dynemb.table import setup
from megatron_dynemb.table.placement import ParallelContext
from tests.checkpoint.served import Model, assert_same, merged, rows_of, serve, start, step
from tests.oracle import stored_rows
from tests.probes import error_of, ids

pytestmark = pytest.mark.timeout(120)


def keys_in(path, section):
    batches = Export.open(path).tables["items"].batches(section)
    return sorted(key for batch in batches for key in batch["keys"].tolist())


def evict_between_deltas(path):
    model, optimizer = start(capacity=4)
    step(model, optimizer, [1, 2, 3, 4])
    token = de.export(model, path / "base")
    step(model, optimizer, [2, 5])  # evicts 1
    token = de.export(model, path / "first", since=token)
    step(model, optimizer, [6, 7])  # evicts 3 and 4
    step(model, optimizer, [3, 5, 7])  # 3 comes back, and evicts 2
    step(model, optimizer, [8])  # evicts 6, which no export has
    de.export(model, path / "second", since=token)
    de.export(model, path / "full")
    return rows_of(model)


@pytest.mark.parametrize("world", [1, 3])
def test_a_key_evicted_between_two_deltas(ranks, tmp_path, world):
    live = merged(ranks(world).run(evict_between_deltas, tmp_path))
    chain = [tmp_path / name for name in ("base", "first", "second")]
    assert_same(rows_of(serve(*chain, capacity=4)), live)
    assert_same(rows_of(serve(tmp_path / "full")), live)
    assert [keys_in(path, "rows") for path in chain] == [[1, 2, 3, 4], [2, 5], [3, 5, 7, 8]]
    assert [keys_in(path, "deleted") for path in chain] == [[], [1], [2, 4]]


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 12, "eviction": de.LFU(), "admission": de.MinFrequency(2)},
        {"eviction": de.TTL(3), "storage": de.Storage(dtype=torch.bfloat16)},
    ],
)
def test_a_delta_from_any_kept_token_after_any_history(tmp_path, options):
    draw = random.Random(0)
    model, optimizer = start(**options)
    chains = {de.export(model, tmp_path / "empty"): [tmp_path / "empty"]}
    for turn in range(20):
        for _ in range(draw.randrange(4)):
            keys = ids(*draw.choices(range(30), k=6))
            match draw.randrange(4):
                case 0:
                    model.items.erase(keys)
                case 1:
                    model.items.write(keys, torch.full((6, 4), float(turn)))
                case _:
                    step(model, optimizer, keys.tolist())
        since, path = draw.choice([*chains][-5:]), tmp_path / str(turn)
        chain = chains[de.export(model, path, since=since)] = [*chains[since], path]
        assert_same(rows_of(serve(*chain, **options)), rows_of(model))


def run_until_killed(path):
    model, optimizer = start(capacity=30)
    step(model, optimizer, range(30))
    kept = de.export(model, path / "base")
    step(model, optimizer, range(25, 40))
    de.save(model, optimizer, path / "saved")
    return kept, de.export(model, path / "lost", since=kept)


def resume(path, kept, lost):
    model, optimizer = start(capacity=30)
    de.load(model, optimizer, path / "saved")
    step(model, optimizer, range(38, 45))
    de.export(model, path / "delta", since=kept)
    return error_of(de.export, model, path / "refused", since=lost), rows_of(model)


def test_tokens_survive_a_resume_on_other_ranks(ranks, tmp_path):
    tokens = ranks(2).run(run_until_killed, tmp_path)[0]
    errors, rows = zip(*ranks(3).run(resume, tmp_path, *tokens), strict=True)
    assert_same(rows_of(serve(tmp_path / "base", tmp_path / "delta")), merged(rows))
    assert keys_in(tmp_path / "delta", "rows") == [*range(25, 45)]
    assert keys_in(tmp_path / "delta", "deleted") == [*range(15)]
    assert all("only the exports from before its checkpoint" in error for error in errors)
    assert not (tmp_path / "refused").exists()
    # A server that followed the lost run must not take the resumed run's delta.
    chain = [tmp_path / name for name in ("base", "lost", "delta")]
    assert f"delta on {tokens[0]!r}, but it holds {tokens[1]!r}" in error_of(serve, *chain)


def export_from_stages(path):
    """The first and last stage share a table, the last has one more, and the middle has none."""
    names = [["tied"], [], ["tied", "head"]][dist.get_rank()]
    tables = nn.ModuleList(de.Table(name, 2) for name in names)
    site = ParallelContext(dist.get_rank(), tie_stages=True)
    setup.place_tables([table._sharded for table in tables], site, dist.group.WORLD)
    token = None
    for turn in range(3):
        for table in tables:
            table.write(ids(turn, 9), torch.full((2, 2), float(turn)))
            table.erase(ids(turn - 2))
        token = de.export(tables, path / str(turn), since=token)
    return {table.name: (stored_rows(table), table._sharded.exports) for table in tables}


def test_pipeline_stages_write_a_tied_table_once(ranks, tmp_path):
    first, _, last = ranks(3).run(export_from_stages, tmp_path)
    server = nn.ModuleList(de.Table(name, 2) for name in ("tied", "head"))
    for turn in range(3):
        de.load_export(server, tmp_path / str(turn))
    for table in server:
        assert_same(stored_rows(table), last[table.name][0])
    assert Export.open(tmp_path / "2").tables["tied"].rows == 2
    assert first["tied"][1] == last["tied"][1]


@pytest.fixture
def chain(tmp_path):
    """A model, and the tokens of a base and two deltas."""
    model, optimizer = start()
    tokens = [None]
    for turn in range(3):
        step(model, optimizer, [turn])
        tokens.append(de.export(model, tmp_path / str(turn), since=tokens[-1]))
    return model, tokens[1:]


def test_a_delta_is_refused_on_anything_but_its_base(tmp_path, chain):
    _, tokens = chain
    assert "holds no export" in error_of(serve, tmp_path / "1")
    assert "is not in checkpoint" in error_of(de.load, Model(), None, tmp_path / "1", dense=False)
    server = serve(tmp_path / "0")
    before = rows_of(server)
    assert f"but it holds {tokens[0]!r}" in error_of(de.load_export, server, tmp_path / "2")
    assert_same(rows_of(server), before)
    server(ids(5))  # lookups change nothing
    assert de.load_export(server, tmp_path / "1") == tokens[1]
    server.items.erase(ids(0))
    assert "has been changed" in error_of(de.load_export, server, tmp_path / "2")


def test_a_delta_does_not_replace_what_it_needs(tmp_path, chain):
    model, tokens = chain
    for folder in ("0", "2"):
        assert "another folder" in error_of(de.export, model, tmp_path / folder, since=tokens[2])
    de.export(model, tmp_path / "1", since=tokens[0])
    assert_same(rows_of(serve(tmp_path / "0", tmp_path / "1")), rows_of(model))


def test_a_delta_keeps_the_types_of_its_base(tmp_path):
    model, optimizer = start()
    token = de.export(model, tmp_path / "base", dtype=torch.bfloat16)
    step(model, optimizer, range(5))
    assert "cannot have" in error_of(de.export, model, tmp_path / "no", token, torch.float32)
    de.export(model, tmp_path / "delta", since=token)
    de.export(model, tmp_path / "full", dtype=torch.bfloat16)
    chained = serve(tmp_path / "base", tmp_path / "delta")
    assert_same(rows_of(chained), rows_of(serve(tmp_path / "full")))

    de.save(model, None, tmp_path / "saved")
    rounded = Model(storage=de.Storage(dtype=torch.float16))
    de.load(rounded, None, tmp_path / "saved")
    assert "Storage.dtype has changed" in error_of(de.export, rounded, tmp_path / "no", token)


def test_the_log_reaches_back_sixteen_exports_and_no_further(tmp_path):
    table, tokens = de.Table("items", 2), []
    for key in range(20):
        table.erase(ids(key - 1))
        table.write(ids(key), torch.ones(1, 2))
        tokens.append(de.export(table, tmp_path / "full"))
    assert len(table._sharded.shard.changes.deleted()[0]) == 15
    assert "last 16 exports" in error_of(de.export, table, tmp_path / "delta", since=tokens[3])
    de.export(table, tmp_path / "delta", since=tokens[4])
    assert keys_in(tmp_path / "delta", "deleted") == [*range(4, 19)]
