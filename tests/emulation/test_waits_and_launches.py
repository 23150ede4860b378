"""What a lookup costs the host: waits for the device, and launches."""

import contextlib
from unittest import mock

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.comm import streams as side_streams
from tests import devices
from tests.emulation import device as emulation
from tests.emulation import scenarios, streams
from tests.emulation.device import launches, waits
from tests.emulation.native import DeviceError
from tests.ranks import Ranks


def _phases(listen, tables):
    """What is heard in each phase of the second step."""
    collection, features, optimizer = scenarios.many_tables(emulation.install(), tables, (4, 6, 16))
    for _ in range(2):
        with listen() as forward:
            outputs = list(collection(features).values())
        upstream = [torch.ones_like(output) for output in outputs]
        with listen() as backward:
            torch.autograd.backward(outputs, upstream)
        with listen() as step:
            optimizer.step()
    return forward, backward, step


@pytest.mark.parametrize("tables", [1, 30])
def test_a_lookup_waits_once_and_backward_never(emulated_kernels, tables):
    assert _phases(waits, tables)[:2] == (["copy to the host"], [])


def test_a_step_waits_no_more_often_for_more_tables(emulated_kernels):
    assert _phases(waits, 30)[2] == _phases(waits, 1)[2]


def test_waits_between_ranks_do_not_grow_with_the_tables(emulated_kernels):
    with devices.under_test(emulated_kernels), contextlib.closing(Ranks(2)) as ranks:
        few, many = (ranks.run(_phases, waits, tables) for tables in (3, 12))
    assert few == many
    assert [(len(forward), len(backward)) for forward, backward, _ in many] == [(1, 0)] * 2


def test_more_tables_add_no_launch(emulated_kernels):
    few, many = ([*map(len, _phases(emulation.operations, tables))] for tables in (3, 30))
    assert few == many


def test_backward_starts_about_a_thread_for_each_id_and_not_a_warp(emulated_kernels):
    embedding = de.Embedding(scenarios.make_table(128)).to(emulated_kernels)
    optimizer = de.EmbeddingOptimizer(embedding)
    rows = embedding(torch.zeros(1024, dtype=torch.int64, device=emulated_kernels))
    with launches() as log:
        rows.backward(torch.ones_like(rows))
    optimizer.zero_grad()
    assert max(each.threads for each in log) == 1024


def test_a_long_bag_gets_a_warp_for_every_four_columns(emulated_kernels):
    bag = de.EmbeddingBag(scenarios.make_table(64)).to(emulated_kernels)
    with torch.no_grad(), launches() as log:
        bag(torch.zeros(1, 2048, dtype=torch.int64, device=emulated_kernels))
    assert log[-1].threads >= 32 * 64 // 4


def _prefetched(device):
    embedding = de.Embedding(scenarios.make_table(8)).to(device)
    optimizer, keys = de.EmbeddingOptimizer(embedding), scenarios.KEYS.to(device)
    with launches() as log:
        embedding.prefetch(keys)
    rows = embedding(keys).detach().cpu()
    optimizer.zero_grad()
    return rows, log


def test_prefetch_fills_rows_on_a_side_stream(emulated_kernels):
    rows, log = _prefetched(emulated_kernels)
    assert log[-1].stream is not streams.current_stream()
    scenarios.assert_same_bits(rows, _prefetched(scenarios.CPU)[0])


def test_a_lookup_that_did_not_wait_for_its_prefetch_would_be_caught(emulated_kernels):
    expected = _prefetched(scenarios.CPU)[0]
    with mock.patch.object(side_streams, "_follow"), pytest.raises((DeviceError, AssertionError)):
        scenarios.assert_same_bits(_prefetched(emulated_kernels)[0], expected)
