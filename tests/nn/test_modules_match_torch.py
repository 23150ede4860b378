"""Values and gradients of `Embedding` and `EmbeddingBag`, beside torch's."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import megatron_dynemb as de
from tests.oracle import OracleTable, merge_rows
from tests.probes import ids, zero_table

KEYS = torch.arange(-4, 8)
dims = st.sampled_from([1, 3, 16, 17, 32, 64, 128, 130])
paddings = st.sampled_from([None, -1, 2])
id_types = st.sampled_from([torch.int32, torch.int64])
keys = st.sampled_from(KEYS.tolist())


def twins(dim):
    table = de.Table("t", dim, init=de.Normal(std=1))
    return table, OracleTable(KEYS, table.read(KEYS), "SGD", lr=1)


def assert_same_gradient(module, oracle, ours, theirs):
    assert_close(ours, theirs)
    upstream = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    ours.backward(upstream)
    theirs.backward(upstream)
    de.finalize_embedding_grads(module)
    touched = oracle.touched
    assert_close(module.table.grad(), (oracle.keys[touched], oracle.weight.grad[touched]))


@given(st.lists(st.integers(0, 3), max_size=3), dims, paddings, id_types, st.data())
def test_embedding_of_any_shape(shape, dim, padding, dtype, data):
    count = torch.Size(shape).numel()
    input = torch.tensor(data.draw(st.lists(keys, min_size=count, max_size=count)), dtype=dtype)
    input = input.view(shape).permute(list(range(len(shape)))[::-1])  # not contiguous
    table, oracle = twins(dim)
    module = de.Embedding(table, padding_idx=padding, sparse=True)
    assert_same_gradient(module, oracle, module(input), oracle.embed(input, padding))


@given(
    st.lists(st.lists(keys, max_size=5), min_size=1, max_size=5),
    st.sampled_from(["sum", "mean", "max", "weighted"]),
    dims,
    paddings,
    id_types,
    st.booleans(),
)
def test_bags_with_offsets(bags, kind, dim, padding, dtype, closed):
    input = torch.tensor([key for bag in bags for key in bag], dtype=dtype)
    offsets = torch.tensor([0, *map(len, bags)]).cumsum(0).to(dtype)[: len(bags) + closed]
    mode = "sum" if kind == "weighted" else kind
    ours = theirs = None
    if kind == "weighted":
        ours, theirs = (torch.linspace(-1, 2, len(input)).requires_grad_() for _ in range(2))
    table, oracle = twins(dim)
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": closed}
    module = de.EmbeddingBag(table, **options)
    expected = oracle.bag(input, offsets, per_sample_weights=theirs, **options)
    assert_same_gradient(module, oracle, module(input, offsets, ours), expected)
    if kind == "weighted":
        assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_one_length(mode):
    table, oracle = twins(4)
    module, input = de.EmbeddingBag(table, mode=mode), KEYS.view(4, 3)
    assert_same_gradient(module, oracle, module(input), oracle.bag(input, mode=mode))
    assert module(KEYS[:0].view(0, 3)).shape == (0, 4)
    assert module(KEYS[:0].view(2, 0)).tolist() == [[0.0] * 4] * 2


def test_ids_past_the_last_offset_are_in_no_bag():
    table, _, optimizer = zero_table()
    weights = torch.ones(3, requires_grad=True)
    table.write(ids(3), torch.ones(1, 2))
    bag = de.EmbeddingBag(table, mode="sum", include_last_offset=True)
    bag(ids(1, 2, 3), ids(0, 2), weights).sum().backward()
    optimizer.step()
    assert table.read(ids(1, 2, 3))[:, 0].tolist() == [-1, -1, 1]
    assert weights.grad.tolist() == [0, 0, 0]


def test_changing_ids_and_offsets_after_forward_does_not_reach_backward():
    table, _, optimizer = zero_table()
    input, offsets = ids(1, 2, 3), ids(0, 1)
    output = de.EmbeddingBag(table, mode="mean")(input, offsets)
    input.fill_(9)
    offsets.fill_(10**9)
    output.sum().backward()
    optimizer.step()
    assert table.read(ids(1, 2, 3, 9))[:, 0].tolist() == [-1, -0.5, -0.5, 0]


def test_asking_for_the_weights_gradient_alone_leaves_the_table_alone():
    table, _, optimizer = zero_table()
    weights = torch.ones(1, 2, requires_grad=True)
    output = de.EmbeddingBag(table, mode="sum")(ids(1, 2)[None], None, weights)
    torch.autograd.grad(output.sum(), weights)
    optimizer.step()
    assert table.num_rows() == 0


def test_the_output_follows_the_models_type_and_rows_stay_float32():
    table, _ = twins(4)
    model = torch.nn.ModuleList([de.Embedding(table), de.Embedding(table, output_dtype=torch.half)])
    rows = table.read(KEYS)
    model.bfloat16()
    assert torch.equal(model[0](KEYS), rows.bfloat16())
    assert [module(KEYS).dtype for module in model] == [torch.bfloat16, torch.half]
    assert torch.equal(table.read(KEYS), rows)
    assert model[0](KEYS)._base is None  # a pipeline stage may not return a view


def _mixed_collection():
    table = de.Table("t", 3, init=de.Normal(std=1))
    collection = de.EmbeddingCollection(
        {m: de.EmbeddingBag(table, mode=m) for m in ("mean", "sum")}
    )
    de.shard(collection)
    values, offsets = KEYS.roll(dist.get_rank()), ids(0, 0, 9, 9, 12)
    outputs = collection({mode: de.Jagged(values, offsets) for mode in ("mean", "sum")})
    sum(output.square().sum() for output in outputs.values()).backward()
    de.finalize_embedding_grads(collection)
    assert torch.equal(values, KEYS.roll(dist.get_rank())) and offsets.tolist() == [0, 0, 9, 9, 12]
    return {mode: output.detach() for mode, output in outputs.items()}, table.grad()


def test_bags_whose_keys_have_different_owners_and_bags_that_are_empty(ranks):
    results = ranks(3).run(_mixed_collection)
    _, oracle = twins(3)
    for rank, (outputs, (owned, _)) in enumerate(results):
        assert len(owned) > 0
        for mode, output in outputs.items():
            expected = oracle.bag(KEYS.roll(rank), ids(0, 0, 9, 9), mode=mode)
            assert_close(output, expected.detach())
            (expected.square().sum() / 3).backward()
    assert_close(merge_rows([grad for _, grad in results]), (KEYS, oracle.weight.grad))
