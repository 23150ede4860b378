"""Whatever happens to a file, a load says which one, and the model stays as it was."""

import json
import pickle
import random
from unittest import mock

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint, manifest, writer
from tests.checkpoint.scenario import Run, merged
from tests.probes import error_of


def save(path):
    run = Run().train(0, 2).track_changes().train(2, 4)
    with mock.patch.object(writer, "BLOCK_BYTES", 300):
        de.save(run.wrapped, run.trainers, path, extra={"step": 4})


def files_of(path):
    return sorted(file for file in path.rglob("*") if file.is_file())


def mutated(data, others, rng):
    """Other bytes than `data`, or None for no file at all."""
    at, noise = rng.randrange(len(data)), rng.randbytes(rng.randint(1, 40))
    changed = rng.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + noise + data[at + len(noise) :],
            data[:at] + bytes(len(data) - at),
            data[:at] + data[at + 1 :],
            data[at:] + data[:at],
            data[:at],
            data + noise,
            b"",
            rng.choice(others),
            None,
        ]
    )
    return mutated(data, others, rng) if changed == data else changed


def read_everything(path):
    for table in Checkpoint(path).tables.values():
        for section in table.sections:
            list(table.batches(section))


def test_seeded_mutations_get_only_clean_errors(tmp_path):
    save(tmp_path)
    run, rng = Run(seed=1).train(20, 23), random.Random(0)
    before, optimizers = merged([run.snapshot()]), repr(run.dense.state_dict())
    contents = {file: file.read_bytes() for file in files_of(tmp_path)}
    assert len(contents) == 8
    for file, data in [*contents.items()] * 50:
        changed = mutated(data, [*contents.values()], rng)
        file.unlink() if changed is None else file.write_bytes(changed)
        assert str(file) in error_of(de.load, run.model, run.trainers, tmp_path)
        if file.name.startswith(("table", "checkpoint")):
            assert str(file) in error_of(read_everything, tmp_path)
        file.write_bytes(data)
    assert merged([run.snapshot()]) == before and repr(run.dense.state_dict()) == optimizers


def test_every_bit_of_the_first_line_counts(tmp_path):
    save(tmp_path)
    file = tmp_path / "checkpoint.json"
    data = file.read_bytes()
    assert json.loads(data)["version"] == 1
    for at in range(data.index(b"\n") + 1):
        for bit in range(8):
            file.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
            assert str(file) in error_of(Checkpoint, tmp_path)


def test_a_newer_format_is_named(tmp_path):
    with mock.patch.object(manifest, "VERSION", 2):
        save(tmp_path)
    message = error_of(de.load, Run().model, None, tmp_path)
    assert "checkpoint.json' has format version 2" in message and "upgrade" in message


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows["parts"][0].update(file="../checkpoint.json"),
        lambda rows: rows["parts"][0].update(rows=2**60),
        lambda rows: rows["parts"][0].update(block_rows=0),
        lambda rows: rows["planes"][0].update(dtype="object"),
        lambda rows: rows["planes"][0].update(dtype="F64"),
        lambda rows: rows["planes"].pop(),
        lambda rows: rows.clear(),
    ],
)
def test_a_manifest_that_is_whole_but_wrong_is_refused(tmp_path, change):
    save(tmp_path)
    content = manifest.read(tmp_path)
    change(content["tables"][1]["sections"]["rows"])
    manifest.commit(tmp_path / content["data"], content)
    assert "checkpoint.json' is malformed" in error_of(de.load, Run().model, None, tmp_path)


def test_nothing_is_unpickled(tmp_path):
    save(tmp_path)
    run = Run()
    with (
        mock.patch.multiple(pickle, load=None, loads=None, Unpickler=None),
        mock.patch.object(torch, "load", None),
    ):
        assert de.load(run.model, run.trainers, tmp_path) == {"step": 4}


def load_each_damaged(path):
    """Only one rank reads the damaged bytes."""
    run, messages = Run(seed=1).train(20, 22), {}
    before = merged([run.snapshot()])
    for file in [file for file in files_of(path) if file.name.startswith("table")]:
        data = file.read_bytes()
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        torch.distributed.barrier()
        messages[str(file)] = error_of(de.load, run.wrapped, run.trainers, path)
        if torch.distributed.get_rank() == 0:
            file.write_bytes(data)
    assert merged([run.snapshot()]) == before
    return messages


def test_every_rank_names_the_file_that_one_of_them_read(ranks, tmp_path):
    ranks(2).run(save, tmp_path)
    for messages in ranks(3).run(load_each_damaged, tmp_path):
        assert len(messages) == 8
        assert all(file in message for file, message in messages.items())
