"""`Table.topk` against a sort of all scores."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_dynemb as de
from megatron_dynemb.ops import topk
from tests import workload
from tests.layouts import EVERY_KIND
from tests.probes import error_of, ids, traffic, zero_table

UNFILLED = (math.inf, -(2**63))


def assert_best(found, keys, rows, queries, k, normalize=False, excluded=None):
    rows, queries = rows.double(), queries.double()
    if normalize:
        rows, queries = F.normalize(rows), F.normalize(queries)
    k = min(k, len(keys))
    assert found.keys.shape == found.scores.shape == (len(queries), k)
    for q, scores in enumerate((queries @ rows.T).float().tolist()):
        pairs = zip(scores, keys.tolist(), strict=True)
        banned = excluded[q] if excluded else []
        best = sorted(
            (-score, key) for score, key in pairs if score > -math.inf and key not in banned
        )
        best = (best + [UNFILLED] * k)[:k]
        assert found.keys[q].tolist() == [key for _, key in best]
        assert found.scores[q].tolist() == [-score for score, _ in best]


def jagged(lists):
    return de.Jagged(
        ids(*(key for keys in lists for key in keys)), ids(0, *map(len, lists)).cumsum(0)
    )


def filled(keys, rows, **options):
    table, _, _ = zero_table(rows.shape[1], **options)
    table.write(keys, rows)
    return table


def small_blocks(elements, queries):
    return mock.patch.multiple(topk, _BLOCK_ELEMENTS=elements, _ROUND_QUERIES=queries)


VECTORS = st.lists(
    st.sampled_from([-1.0, 0, 0, 1, 1, 2, math.inf, math.nan]), min_size=2, max_size=2
)
KEYS = st.integers(-9, 9) | st.sampled_from(workload.EDGE_KEYS)


@given(
    st.dictionaries(KEYS, VECTORS),
    st.lists(st.tuples(VECTORS, st.lists(KEYS)), max_size=5),
    st.integers(0, 6) | st.just(2**62),
)
def test_ties_nan_and_too_few_rows_give_the_oracles_keys(stored, asked, k):
    keys, rows = ids(*stored), torch.tensor([*stored.values()]).view(-1, 2).float()
    queries = torch.tensor([query for query, _ in asked]).view(-1, 2).float()
    excluded = [banned for _, banned in asked]
    with small_blocks(12, 2):
        found = filled(keys, rows).topk(queries, k, exclude=jagged(excluded))
    assert_best(found, keys, rows, queries, k, excluded=excluded)


def _case(rank):
    """Each row is there four times, under keys that have different owners."""
    generator = torch.Generator().manual_seed(0)
    keys = ids(*workload.EDGE_KEYS, *range(5, 120))[torch.randperm(120, generator=generator)]
    rows = torch.randn(30, 7, generator=generator).bfloat16().float().repeat(4, 1)
    rows[0], rows[1, 6] = 0, math.nan
    queries = torch.randn([5, 0, 2, 1][rank], 7, generator=generator.manual_seed(rank + 1))
    excluded = [[999, *keys[rank + q :: q + 1].tolist()] for q in range(len(queries))]
    return keys, rows, queries, excluded


def _search(sharding):
    keys, rows, queries, excluded = _case(dist.get_rank())
    table = filled(keys, rows, sharding=sharding, storage=de.Storage(dtype=torch.bfloat16))
    with small_blocks(500, 8):
        plain = table.topk(queries, 6)
        cosines = table.topk(queries, 10, normalize=True, exclude=jagged(excluded))
    everything = table.topk(queries, 1000, exclude=keys[:3].expand(len(queries), 3))
    table.erase(keys)
    return plain, cosines, everything, table.topk(queries, 3)


@pytest.mark.parametrize(("world", "sharding"), EVERY_KIND, ids=str)
def test_every_layout_answers_each_ranks_own_queries(ranks, world, sharding):
    for rank, (plain, cosines, everything, empty) in enumerate(ranks(world).run(_search, sharding)):
        keys, rows, queries, excluded = _case(rank)
        assert_best(plain, keys, rows, queries, 6)
        assert_best(cosines, keys, rows, queries, 10, True, excluded)
        assert_best(everything, keys, rows, queries, 1000, False, [keys[:3].tolist()] * 5)
        assert_best(empty, keys[:0], rows[:0], queries, 3)


def _bytes_sent(count):
    table = filled(torch.arange(count), torch.randn(count, 8))
    with traffic() as calls:
        table.topk(torch.randn(4, 8), 5)
    return sum(call.sent_bytes for call in calls if call.kind != "handshake")


def test_traffic_does_not_grow_with_the_table(ranks):
    assert ranks(2).run(_bytes_sent, 100) == ranks(2).run(_bytes_sent, 10_000)


class _Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.elements = max(self.elements, result.numel())
        return result


def test_no_tensor_is_larger_than_a_block():
    table, queries = filled(torch.arange(3000), torch.randn(3000, 4)), torch.randn(100, 4)
    with small_blocks(4096, 32), _Largest() as largest:
        table.topk(queries, 5)
    assert 2048 < largest.elements <= 4096


@pytest.mark.not_emulated("its autocast also narrows float64, unlike that of CUDA")
def test_autocast_and_autograd_play_no_part(device):
    keys, rows, queries, _ = _case(0)
    with torch.autocast(device.type):
        found = filled(keys, rows).topk(queries.clone().requires_grad_(), 6)
    assert not found.scores.requires_grad
    assert_best(found, keys, rows, queries, 6)


MISTAKES = {
    "queries must be a tensor": {"queries": [[1.0, 2.0]]},
    "queries must be floating-point": {"queries": ids(1, 2)[None]},
    "queries must have shape (queries, 2), not (2,)": {"queries": torch.ones(2)},
    "queries must have shape (2, 2), not (2, 3)": {"queries": torch.ones(2, 3)},
    "topk's k must be an integer from 0": {"k": -1},
    "topk's normalize must be True or False": {"normalize": "l2"},
    "reached topk(k=2, normalize=False)": {"k": 2},
    "exclude has 1 lists of keys for 2 queries": {"exclude": jagged([[1]])},
    "offsets must rise from 0 to 2": {"exclude": de.Jagged(ids(1, 2), ids(0, 3, 2))},
    "offsets must rise from 0 to 3": {"exclude": de.Jagged(ids(1, 2, 3), ids(0, 1, 2))},
    "exclude takes no weights": {"exclude": de.Jagged(ids(1), ids(0, 0, 1), torch.ones(1))},
    "exclude must be a de.Jagged or have 2 dimensions": {"exclude": ids(1, 2)},
    "excluded keys must be int64": {"exclude": torch.ones(2, 1)},
}


def _refused():
    table, right = filled(ids(4, 5), torch.eye(2)), {"queries": torch.eye(2), "k": 1}
    wrong = MISTAKES.values() if dist.get_rank() else [{}] * len(MISTAKES)
    messages = [error_of(table.topk, **right | mistake) for mistake in wrong]
    return messages, table.topk(**right).keys.tolist()


def test_one_ranks_mistake_raises_on_all_and_the_next_call_works(ranks):
    for messages, keys in ranks(2).run(_refused):
        for message, text in zip(messages, MISTAKES, strict=True):
            assert "table 't'" in message and text in message and "rank 1" in message
        assert keys == [[4], [5]]
