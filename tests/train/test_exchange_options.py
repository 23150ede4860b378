"""How gradients travel changes the rounding at most."""

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests import workload
from tests.probes import first_column, ids, zero_table

EXACT = {
    "immediate": de.Exchange(mode="immediate"),
    "buckets": de.Exchange(bucket_bytes=300),
    "buckets smaller than a row": de.Exchange(bucket_bytes=1),
    "a message for each table": de.Exchange(bucket_bytes=0),
    "a bound": de.Exchange(working_set_bytes=2000),
    "a bound of zero, immediate": de.Exchange(working_set_bytes=0, mode="immediate"),
}


@pytest.mark.parametrize("schedule", [workload.one_by_one, workload.all_forwards_first])
@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("name", EXACT)
def test_rows_match_the_oracle(ranks, name, world, schedule):
    results = ranks(world).run(workload.train, "Adam", 4, exchange=EXACT[name], schedule=schedule)
    workload.assert_matches(results, workload.expected("Adam"))


def test_a_scale_multiplies_the_gradient_before_the_norm(ranks):
    results = ranks(2).run(workload.train, "SGD", 4, exchange=de.Exchange(scale=3.0))
    workload.assert_matches(results, workload.expected("SGD", scale=3.0))


def _bfloat16_wire(values):
    table, embedding, optimizer = zero_table(
        len(values), exchange=de.Exchange(dtype=torch.bfloat16)
    )
    embedding(torch.arange(20)).backward(values.expand(20, -1))
    optimizer.step()
    return table.read(torch.arange(20))


def test_bfloat16_rounds_what_travels_as_torch_does_and_sums_in_float32(ranks):
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    values = torch.tensor([0.1, -3.3333, 1e-20, *ties, torch.inf, torch.nan])
    expected = -(values + values.bfloat16().float()) / 2  # the owner's own part does not travel
    for rows in ranks(2).run(_bfloat16_wire, values):
        torch.testing.assert_close(rows, expected.expand(20, -1), rtol=0, atol=0, equal_nan=True)


def _peak(bound):
    table, embedding, optimizer = zero_table(64, exchange=de.Exchange(working_set_bytes=bound))
    for i in range(20):
        # Only rank 0 passes the bound, and all must agree to free their slots.
        keys = torch.arange(100 * i, 100 * i + 100) if dist.get_rank() == 0 else ids(0)
        embedding(keys).sum().backward()
    optimizer.step()
    assert first_column(table, 0, 1, 1999) == [-10.5, -0.5, -0.5]
    return table.stats().working_set_peak_bytes


def test_the_working_set_stays_within_its_bound_and_one_lookup(ranks):
    bound = 100_000
    unbounded, bounded = (ranks(2).run(_peak, each)[0] for each in (None, bound))
    assert unbounded > 2000 * 64 * 4 * 2
    assert bound < bounded <= bound + unbounded / 20
    assert ranks(2).run(_peak, 0)[0] <= unbounded / 19  # one lookup, and no slot of the next


def _weights_after_freeing():
    table, embedding, _optimizer = zero_table(1, exchange=de.Exchange(working_set_bytes=0))
    keys, weights = torch.arange(50), torch.ones(1, 50, requires_grad=True)
    table.write(keys, keys[:, None].float())
    output = de.EmbeddingBag(table, mode="sum")(keys[None], None, weights)
    for i in range(1, 4):
        embedding(keys + 50 * i)
    output.sum().backward()
    return weights.grad[0].tolist()


def test_weights_get_their_gradient_after_their_slots_were_freed(ranks):
    assert ranks(2).run(_weights_after_freeing) == [list(range(50))] * 2
