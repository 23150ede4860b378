"""A table moves between devices as a parameter does, and takes all that it has along."""

import sys

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from megatron_dynemb import kernels
from megatron_dynemb.kernels import library
from tests import devices
from tests.checkpoint.scenario import Run, merged, snapshot
from tests.probes import error_of, first_column, ids, zero_table


@pytest.fixture
def gpu(device):
    if device.type == "cpu":
        pytest.skip("it needs a second device: --device cuda or emulated")
    return device


def _there_and_back(budget):
    stayed, moved = (Run(storage=de.Storage(device_bytes=budget)).train(0, 2) for _ in range(2))
    for run in (stayed, moved):
        run.track_changes().train(2, 4)
    tables = moved.model.lookups
    assert tables.cpu().a.table.device == devices.CPU
    on_host = moved.model.items.read(ids(0, -1))
    assert on_host.is_cpu and torch.equal(on_host, stayed.model.items.read(ids(0, -1)).cpu())
    tables.to(devices.current())
    return [merged([snapshot(run.train(4, 6).model)]) for run in (stayed, moved)]


@pytest.mark.parametrize(("world", "budget"), [(1, None), (2, 48 * 7)])
def test_training_goes_on_with_the_same_bits(gpu, ranks, world, budget):
    for stayed, moved in ranks(world).run(_there_and_back, budget):
        assert moved == stayed and stayed["items", "deleted"]


def test_outputs_and_answers_are_on_the_tables_device(gpu):
    table, embedding, optimizer = zero_table()
    on_host = ids(1, 2).cpu()
    table.write(on_host, torch.ones(2, 2).cpu())
    embedding(ids(1)).sum().backward()
    norm = optimizer.clip_grad_norm_(1.0)
    answers = [table.read(on_host), table.contains(on_host), *table.grad(), norm]
    assert {tensor.device for tensor in [*answers, *next(table.local_rows())]} == {gpu}
    assert f"device={gpu}" in repr(table)
    assert {tensor.device for tensor in embedding.state_dict().values()} == {devices.CPU}


def test_what_would_be_left_behind_stops_the_move(gpu):
    table, embedding, optimizer = zero_table()
    embedding(ids(1)).sum().backward()
    assert "'t': it cannot move to cpu while it has a gradient" in error_of(embedding.cpu)
    optimizer.step()
    output = embedding(ids(1))
    embedding.cpu()
    assert "a lookup from before" in error_of(output.sum().backward)
    assert first_column(table, 1) == [-1]


def test_ids_and_tables_on_different_devices_are_refused(gpu):
    _, embedding, _ = zero_table()
    assert f"ids are on cpu, and the table is on {gpu}" in error_of(embedding, ids(1).cpu())
    both = de.EmbeddingCollection({"a": embedding, "b": de.Embedding(de.Table("u", 2).cpu())})
    message = error_of(both, {"a": ids(1), "b": ids(1).cpu()})
    assert "'u': it is on cpu, and table 't' is on" in message and "device_bytes=0" in message


def _one_rank_on_the_host():
    table, embedding, _ = zero_table()
    embedding.to("cpu" if dist.get_rank() else table.device)
    return error_of(embedding, torch.arange(9).to(table.device))


def test_ranks_with_different_devices_all_raise(gpu, ranks):
    for message in ranks(2).run(_one_rank_on_the_host):
        assert "on the CPU of some and on the GPU of others" in message


def test_without_the_cuda_part_the_error_says_how_to_build_it(monkeypatch):
    monkeypatch.delitem(library.ACCELERATORS, "cuda", raising=False)
    monkeypatch.setitem(sys.modules, "megatron_dynemb.kernels._cuda", None)
    problem = kernels.missing_kernels(torch.device("cuda", 0))
    assert "built without its CUDA kernels" in problem and "nvcc" in problem
    assert "CPU and CUDA only" in kernels.missing_kernels(torch.device("xla"))
