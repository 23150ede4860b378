"""What the host pays from `update.reserve` to the end of the step: waits, and launches."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from megatron_dynemb.store import pages
from tests import devices
from tests.emulation import device as emulation
from tests.emulation import scenarios
from tests.emulation.device import operations, waits
from tests.policies.many_tables import Run
from tests.probes import error_of
from tests.ranks import Ranks

WAITS = {
    "plain": 1,
    "column-wise": 1,
    "tiers": 1,
    "full": 3,
    "full, expiring": 3,
    "full, column-wise": 3,
}


@pytest.fixture(scope="module")
def pools(emulated):
    with devices.under_test(emulation.install()), contextlib.ExitStack() as stack:
        yield {size: stack.enter_context(contextlib.closing(Ranks(size))) for size in (2, 3)}


def _cost(kind, count):
    """Of the third step, in which no shard grows."""
    run = Run(kind, count, emulation.install())
    run.reserve(500)
    for _ in range(3):
        run.backward()
        with waits() as waited, operations() as launched:
            run.update()
    return len(waited), len(launched)


def _costs(kind):
    return [_cost(kind, count) for count in (2, 7)]


@pytest.mark.parametrize("kind", WAITS)
def test_waits_and_launches_do_not_grow_with_ranks_or_tables(pools, kind):
    few, many = _costs(kind)
    assert few == many and many[0] == WAITS[kind]
    by_rank = [
        cost for pool in pools.values() for costs in pool.run(_costs, kind) for cost in costs
    ]
    assert {waited for waited, _ in by_rank} == {WAITS[kind]}
    assert len({launched for _, launched in by_rank}) == 1


@pytest.mark.parametrize(("kind", "waited"), [("averaging", 21), ("averaging later", 16)])
def test_nor_do_those_of_a_sync_of_replicas(pools, kind, waited):
    by_rank = {
        cost for pool in pools.values() for costs in pool.run(_costs, kind) for cost in costs
    }
    assert [count for count, _ in by_rank] == [waited]


def _growing():
    """Only the last rank must grow, and at first it cannot."""
    run = Run("plain", 2, emulation.install())
    last = dist.get_rank() == dist.get_world_size() - 1
    run.reserve(0 if last else 500)
    run.backward()
    with mock.patch.object(pages, "allocate_for_table", side_effect=MemoryError):
        message = error_of(run.update)
    before = run.tables[0].num_rows()
    with waits() as waited:
        run.update()
    return message, before, run.tables[0].num_rows(), len(waited)


def test_a_step_that_grows_takes_a_second_handshake_in_which_all_can_fail(pools):
    results = pools[2].run(_growing)
    assert all("no memory to grow" in message for message, *_ in results)
    assert [result[1:] for result in results] == [(0, 100, 2)] * 2


def _rows(device, kind):
    run = Run(kind, 3, device)
    for _ in range(3):
        run.backward()
        run.update()
    return [(scenarios.contents(t), t.stats().promotions, t.stats().refusals) for t in run.tables]


@pytest.mark.parametrize("kind", ["tiers", "full", "full, expiring"])
def test_tables_that_share_the_launches_get_the_rows_of_the_cpu(accelerator, kind):
    scenarios.assert_same_as_on_cpu(_rows, accelerator, kind)


def _averages_match_the_cpu(kind):
    scenarios.assert_same_as_on_cpu(_rows, emulation.install(), kind)


@pytest.mark.parametrize("kind", ["averaging", "averaging later"])
def test_so_do_replicas_that_average(pools, kind):
    pools[2].run(_averages_match_the_cpu, kind)


def _steady_waits(device):
    """A table that is far larger than a step, so that its queue lasts for many."""
    table = scenarios.make_table(1, "SGD", capacity=20_000).to(device)
    optimizer = de.EmbeddingOptimizer(embedding := de.Embedding(table))
    table.write(torch.arange(20_000).to(device), torch.zeros(20_000, 1, device=device))
    table._sharded.shard.reserve(100)
    counts, threads = set(), []
    for step in range(24):
        keys = torch.cat([torch.arange(60) + 10**6 * (step + 1), torch.arange(20) * 7 + 90 * step])
        embedding(keys.to(device)).sum().backward()
        with waits() as waited, emulation.launches() as launched:
            optimizer.step()
        counts.add(len(waited))
        threads.append(max(launch.threads for launch in launched))
    return counts, sum(count >= 20_000 for count in threads)


def test_a_large_table_is_scanned_rarely_and_without_a_wait(emulated_kernels):
    counts, scans = _steady_waits(emulated_kernels)
    assert counts == {3} and 2 <= scans <= 5
