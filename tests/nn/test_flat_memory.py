import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import megatron_dynemb as de
from tests import devices
from tests.probes import zero_table


def allocations(function):
    """The size of each allocation that torch makes during the call. Large pages are not seen."""
    if devices.current().type == "cuda":
        return requested_of_cuda(function)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = profiler.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.name() == "[memory]"]


def requested_of_cuda(function):
    """Two totals. The profiler gives the sizes of cached blocks, which earlier tests affect."""
    before, _, after = torch.cuda.memory_stats(), function(), torch.cuda.memory_stats()
    names = "requested_bytes.all.allocated", "requested_bytes.all.freed"
    allocated, freed = (after.get(name, 0) - before.get(name, 0) for name in names)
    return [allocated, -freed]


def _small_and_large():
    parts = {rows: zero_table(16) for rows in (20_000, 200_000)}
    return [_step_allocations(rows, *part) for rows, part in parts.items()]


def _step_allocations(rows, table, embedding, optimizer):
    table.write(torch.arange(rows), torch.ones(rows, 16))

    def step():
        for microbatch in torch.arange(2000).chunk(4):
            embedding(microbatch).sum().backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()

    return [sum(size for size in allocations(step) if size > 0) for _ in range(2)]


def test_a_step_allocates_the_same_on_ten_times_the_rows(ranks):
    for world in (1, 2):
        for small, large in ranks(world).run(_small_and_large):
            assert small == large
            assert small[1] >= 2000 * 16 * 4  # the profiler did see the outputs


@pytest.mark.not_emulated("the profiler also counts the memory of the device's own Python")
def test_a_thousand_forwards_without_grad_keep_nothing():
    table = de.Table("t", 16)
    embedding = de.Embedding(table)

    @torch.no_grad()
    def forwards(first, count):
        for i in range(first, first + count):
            embedding(torch.arange(100) + 100 * i)

    sizes = allocations(lambda: forwards(0, 1000))
    assert max(sizes) > 0 and sum(sizes) < 20_000  # a single batch's rows and slots
    assert table.num_rows() == table.stats().working_set_peak_bytes == 0


def test_the_phases_have_profiler_ranges():
    embedding = de.Embedding(de.Table("t", 2))
    optimizer = de.EmbeddingOptimizer(embedding)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        embedding(torch.arange(3)).sum().backward()
        optimizer.step()
    names = {event.name for event in profiler.events() if event.name.startswith("dynemb-")}
    assert names == {f"dynemb-{name}" for name in ("lookup", "accumulate", "exchange", "update")}
