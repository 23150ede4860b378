"""The files themselves, written and read in one process."""

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint, SavedOptimizer, SavedTable, Writer, writer

pytestmark = pytest.mark.cpu_only

NAME = "../it/ems é"


def records(rows, dim=3):
    generator = torch.Generator().manual_seed(rows)
    return {
        "keys": torch.arange(rows) * 0x9E37_79B9_7F4A - 2**63,
        "weights": torch.randn(rows, dim, generator=generator).bfloat16(),
        "state": torch.randn(rows, 2 * dim, generator=generator),
        "scores": torch.arange(rows),
    }


def saved_table():
    spec = de.Table(NAME, 3, init=de.Uniform(low=-1, high=2), seed=2**64 - 1)._sharded.spec
    return spec, SavedTable.of(spec, optimizer=SavedOptimizer.of(de.Adam(betas=(0.5, 0.6)), 7))


def write(path, *batches):
    with Writer(path) as out:
        out.add_table(saved_table()[1], batches)


def joined(batches):
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def test_records_and_options_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BLOCK_BYTES", 200)
    whole = records(1000)
    cuts = [(0, 1), (1, 1), (1, 700), (700, 1000)]
    write(tmp_path, *({name: field[a:b] for name, field in whole.items()} for a, b in cuts))

    table = Checkpoint(tmp_path).table(NAME)
    assert table.rows == 1000 and len(table.sections["rows"].parts) > 1
    assert table.saved.make_spec() == saved_table()[0]
    assert table.saved.optimizer.make_rule() == de.Adam(betas=(0.5, 0.6))
    assert table.saved.optimizer.steps == 7
    torch.testing.assert_close(joined(table.batches()), whole, rtol=0, atol=0)
    assert list(next(table.batches(fields=["keys"]))) == ["keys"]


def test_the_safetensors_library_reads_the_files(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    write(tmp_path, records(51))
    (file,) = tmp_path.glob("*/*.safetensors")
    found = library.load_file(file)
    del found["crc32"]
    torch.testing.assert_close(found, records(51), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([records(5), records(2)], "more than once"),
        ([records(5, dim=4)], "cannot have"),
        ([{"keys": torch.arange(2), "weights": torch.ones(2, 3)}], "have no 'state'"),
        ([{**records(5), "scores": torch.arange(4)}], "differ"),
    ],
)
def test_a_refused_write_leaves_the_last_checkpoint(tmp_path, batches, message):
    write(tmp_path, records(9))
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(de.TableError, match=message):
        write(tmp_path, *batches)
    assert sorted(tmp_path.rglob("*")) == before
    assert Checkpoint(tmp_path).table(NAME).rows == 9


def test_tables_are_found_within_a_megatron_checkpoint(tmp_path):
    write(tmp_path / "iter_0000003" / "tables", records(3))
    write(tmp_path / "iter_0000005" / "tables", records(5))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    assert Checkpoint(tmp_path).table(NAME).rows == 3
    assert Checkpoint(tmp_path / "iter_0000005").table(NAME).rows == 5
