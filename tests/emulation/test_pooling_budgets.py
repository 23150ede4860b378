"""What pooling on the owners costs a step: host waits, launches and collectives."""

import contextlib
import itertools
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests import devices
from tests.emulation.device import install, operations, waits
from tests.probes import traffic
from tests.ranks import Ranks

SHARDINGS = {"row-wise": de.RowWise(), "table-wise": de.TableWise()}
WORLDS, TABLES = (2, 3), (3, 12)


class Cost(NamedTuple):
    waits: int
    collectives: int
    launches: int
    """Of our kernels, and of torch's."""


@contextlib.contextmanager
def _measuring(costs, phase):
    with waits() as waited, operations() as launched, traffic() as sent:
        yield
    costs[phase] = Cost(len(waited), len(sent), len(launched))


def _second_step(sharding, num_tables, uneven=False):
    """Each table has a weighted sum and a mean. If `uneven`, rank 0 leaves an output unused."""
    options = {"sharding": SHARDINGS[sharding], "exchange": de.Exchange(pooling="owner")}
    keys, offsets = torch.arange(4), torch.tensor([0, 1, 4])
    modules, features, costs = {}, {}, {}
    for t in range(num_tables):
        table = de.Table(f"t{t}", 4, **options)
        for mode, weights in (("sum", torch.ones(4)), ("mean", None)):
            modules[f"{mode}{t}"] = de.EmbeddingBag(table, mode=mode)
            features[f"{mode}{t}"] = de.Jagged(keys, offsets, weights)
    collection = de.EmbeddingCollection(modules)
    optimizer = de.EmbeddingOptimizer(collection)
    for _ in range(2):
        with _measuring(costs, "forward"):
            outputs = list(collection(features).values())
        outputs = outputs[uneven and dist.get_rank() == 0 :]
        upstream = [torch.ones_like(output) for output in outputs]
        with _measuring(costs, "backward"):
            torch.autograd.backward(outputs, upstream)
        with _measuring(costs, "finalize"):
            de.finalize_embedding_grads(collection)
        optimizer.step()
    return costs


def _all_cases():
    cases = [*itertools.product(SHARDINGS, TABLES, [False]), ("row-wise", TABLES[0], True)]
    return {case: _second_step(*case) for case in cases}


@pytest.fixture(scope="module")
def costs(emulated):
    """For each world, every rank's costs by case and phase."""
    device, results = install(), {}
    for world in WORLDS:
        with devices.under_test(device), contextlib.closing(Ranks(world)) as ranks:
            results[world] = ranks.run(_all_cases)
    return results


def _seen(costs, sharding, phase):
    """The different costs among all worlds, ranks and numbers of tables."""
    by_rank = itertools.chain(*costs.values())
    return {cases[sharding, tables, False][phase] for cases in by_rank for tables in TABLES}


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_lookup_has_two_waits_and_three_collectives(costs, sharding):
    assert {cost[:2] for cost in _seen(costs, sharding, "forward")} == {(2, 3)}


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_backward_neither_waits_nor_sends(costs, sharding):
    assert {cost[:2] for cost in _seen(costs, sharding, "backward")} == {(0, 0)}


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_finalize_waits_only_in_the_handshakes_for_bags_and_for_rows(costs, sharding):
    assert {cost[:2] for cost in _seen(costs, sharding, "finalize")} == {(2, 3)}


def test_ranks_that_use_different_outputs_pay_one_more_wait_and_collective(costs):
    by_rank = itertools.chain(*costs.values())
    assert {cases["row-wise", TABLES[0], True]["finalize"][:2] for cases in by_rank} == {(3, 4)}


@pytest.mark.parametrize("phase", ["forward", "backward", "finalize"])
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_launches_are_flat_in_ranks_and_tables(costs, sharding, phase):
    assert len({cost.launches for cost in _seen(costs, sharding, phase)}) == 1
