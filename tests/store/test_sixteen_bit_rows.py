import pytest
import torch
from torch.testing import assert_close

import megatron_dynemb as de
from megatron_dynemb import kernels
from tests.probes import ids
from tests.workload import rank_and_world

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_every_value_reads_back(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float().view(-1, 16)
    table = de.Table("t", 16, storage=de.Storage(dtype=dtype))
    table.write(torch.arange(len(values)), values)
    same(table.read(torch.arange(len(values))), values)


@pytest.mark.parametrize("std", [1e-7, 1e-4, 1.0, 1e5])
def test_initial_values_are_rounded_as_torch_rounds(dtype, std):
    keys, init = torch.arange(2000), de.Normal(std=std)
    narrow = de.Table("t", 33, init=init, storage=de.Storage(dtype=dtype))
    same(narrow.read(keys), de.Table("t", 33, init=init).read(keys).to(dtype).float())


def _one_step(dtype, start, change, seed=0, dim=101):
    rank, world = rank_and_world()
    options = {"init": de.Constant(value=start), "seed": seed, "storage": de.Storage(dtype=dtype)}
    table = de.Table("t", dim, optimizer=de.SGD(lr=1), **options)
    other = de.Table("u", 3, init=de.Constant(value=7))  # follows an odd row in the message
    collection = de.EmbeddingCollection({"t": de.Embedding(table), "u": de.Embedding(other)})
    optimizer, keys = de.EmbeddingOptimizer(collection), torch.arange(1000)
    outputs = collection(dict.fromkeys("tu", keys[rank::world]))
    assert outputs["t"].unique().tolist() == [start] and outputs["u"].unique().tolist() == [7]
    (-change * world * outputs["t"]).sum().backward()
    optimizer.step()
    return table.read(keys)


@pytest.mark.parametrize("start", [1.0, -1.0, 2**-20])
def test_rounding_is_to_a_neighbour_and_right_on_average(dtype, start):
    value = torch.tensor(start, dtype=dtype)
    spacing = (torch.nextafter(value, 2 * value) - value).item()
    rows = _one_step(dtype, start, spacing / 8)
    assert sorted(rows.unique().tolist(), key=abs) == [start, start + spacing]
    assert (rows != start).float().mean().item() == pytest.approx(1 / 8, abs=0.004)  # 4 sigma


def test_rounding_follows_the_seed_and_not_the_layout_or_the_instruction_set(ranks, dtype):
    rows = _one_step(dtype, 1.0, 2**-12)
    same(ranks(2).run(_one_step, dtype, 1.0, 2**-12)[0], rows)
    assert not torch.equal(_one_step(dtype, 1.0, 2**-12, seed=1), rows)
    for path in kernels.instruction_sets():  # the last is the default
        kernels.use_instruction_set(path)
        same(_one_step(dtype, 1.0, 2**-12), rows)


def test_small_updates_add_up_over_steps(dtype):
    options = {"init": de.Constant(value=1), "storage": de.Storage(dtype=dtype)}
    table = de.Table("t", 512, optimizer=de.Adam(lr=1e-4), **options)
    embedding = de.Embedding(table)
    optimizer = de.EmbeddingOptimizer(embedding)
    for _ in range(500):
        embedding(ids(1)).sum().backward()
        optimizer.step()
    row = table.read(ids(1))
    assert row.mean().item() == pytest.approx(0.95, abs=0.003) and row.std() < 0.02


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_pool_in_float32(dtype, mode):
    table, keys = de.Table("t", 5, storage=de.Storage(dtype=dtype)), torch.arange(12).view(3, 4)
    weights = torch.ones(3, 4, requires_grad=True) if mode == "sum" else None
    output, rows = de.EmbeddingBag(table, mode=mode)(keys, None, weights), table.read(keys)
    assert_close(output, getattr(rows, mode.replace("max", "amax"))(1))
    if weights is not None:
        assert_close(torch.autograd.grad(output.sum(), weights)[0], rows.sum(2))
