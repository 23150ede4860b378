"""The policies of all tables share their collectives, and those of eviction stay small."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from megatron_dynemb.policies import selection
from tests.policies.many_tables import Run
from tests.probes import error_of, traffic, zero_table

pytestmark = pytest.mark.cpu_only


def _collectives(kind, count):
    run = Run(kind, count)
    for _ in range(2):
        run.step()
    # On a GPU the host cannot see that a search has ended early.
    every_round = mock.patch.object(selection.Shortlists, "known_to_be_found", return_value=False)
    with every_round, traffic() as calls:
        run.step()
    return len(calls), run.tables[-1].stats().evictions > 0


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("kind", ["full", "full, expiring", "column-wise", "full, column-wise"])
def test_a_step_has_at_most_20_collectives_for_any_number_of_tables(ranks, kind, world):
    few, many = (ranks(world).run(_collectives, kind, count) for count in (2, 60))
    assert few == many
    assert all(calls <= 20 and evicts == ("full" in kind) for calls, evicts in many)


def _bytes_to_choose(per_rank):
    """Returns the bytes of the search, and those of every other rank's share of the evictions."""
    world = dist.get_world_size()
    table, embedding, optimizer = zero_table(1, capacity=per_rank * world)
    for step in range(2):
        keys = torch.arange(per_rank) * world + dist.get_rank() + step * 10**9
        embedding(keys).sum().backward()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            optimizer.step()
    assert table.stats().evictions == per_rank * world
    return sum(call.args[0].nbytes for call in reduce.call_args_list), 16 * per_rank * (world - 1)


@pytest.mark.parametrize("world", [2, 4])
def test_a_rank_receives_far_less_than_the_others_lowest_rows(ranks, world):
    for received, lowest_rows in ranks(world).run(_bytes_to_choose, 20_000):
        assert 0 < received < min(20_000, lowest_rows / 16)


def test_the_pivots_grow_with_the_logarithm_of_the_rows():
    pivots = [selection._num_pivots(2**bits) for bits in (12, 18, 24)]
    assert pivots[2] - pivots[1] == pivots[1] - pivots[0] < 100


def _with_searches_that_stay_open():
    table = de.Table("t", 1, capacity=700, eviction=de.TTL(900))
    embedding = de.Embedding(table)
    optimizer, keys = de.EmbeddingOptimizer(embedding), torch.arange(3000) * -(3**31)
    kept = []
    with mock.patch.object(selection, "_num_pivots", return_value=1):
        for scores in (torch.arange(3000), torch.arange(3000) * 2):  # capacity, and then age
            embedding(keys, scores=scores).sum().backward()
            optimizer.step()
            kept.append(table.contains(keys).nonzero()[:, 0].tolist())
    return kept


def test_a_search_that_stays_open_goes_on_until_it_is_exact(ranks):
    expected = [[*range(2300, 3000)], [*range(2550, 3000)]]
    assert ranks(3).run(_with_searches_that_stay_open) == [expected] * 3


def _no_memory_for_the_lists_of_the_last_rank():
    table, embedding, optimizer = zero_table(capacity=10)
    embedding(torch.arange(50)).sum().backward()
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == dist.get_world_size() - 1:
            patch.setattr(selection, "Shortlists", mock.Mock(side_effect=MemoryError("refused")))
        message = error_of(optimizer.step)
    rows = table.num_rows()
    optimizer.step()
    return message, rows, table.contains(torch.arange(50)).nonzero()[:, 0].tolist()


def test_a_rank_that_fails_in_a_search_makes_all_raise_and_the_next_step_evicts(ranks):
    for message, rows, kept in ranks(3).run(_no_memory_for_the_lists_of_the_last_rank):
        assert "refused" in message and (rows, kept) == (50, [*range(40, 50)])


def _one_part_forgets_its_gradient():
    run = Run("column-wise", 2)
    run.backward()
    if dist.get_rank() == 0:
        run.optimizer.zero_grad()
    message = error_of(run.update)
    run.optimizer.zero_grad()
    run.step()
    return message, run.tables[0].num_rows()


def test_parts_with_different_keys_raise_before_they_send_their_squares(ranks):
    for message, rows in ranks(2).run(_one_part_forgets_its_gradient):
        assert "have gradients for different keys" in message and rows == 100
