"""Only the optimizer step changes a table, and the user decides when each phase happens."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import megatron_dynemb as de
from megatron_dynemb.store import memory, working_set
from tests import workload
from tests.probes import error_of, first_column, ids, zero_table


def _stages():
    table, embedding, optimizer = zero_table()
    (embedding(ids(1, 2, 2)).sum() * (dist.get_rank() + 1)).backward()
    early = error_of(table.grad)
    de.finalize_embedding_grads(embedding)
    gradient = {int(key): row[0].item() for key, row in zip(*table.grad(), strict=True)}
    before = table.num_rows(), first_column(table, 1, 2)
    optimizer.step()
    return early, gradient, before, first_column(table, 1, 2), len(table.grad()[0])


def test_finalize_aggregates_and_only_the_step_updates(ranks):
    results = ranks(2).run(_stages)
    assert results[0][1] | results[1][1] == {1: 1.5, 2: 3.0}
    assert len(results[0][1]) + len(results[1][1]) == 2
    for early, _, before, after, left in results:
        assert "finalize_embedding_grads" in early
        assert (before, after, left) == ((0, [0, 0]), [-1.5, -3], 0)


def _discarded_round_first(model, forward, batches, next_batches):
    model.sparse(next_batches[0][0])["mean"].sum().backward()
    de.finalize_embedding_grads(model)
    model.sparse["mean"].table._sharded.optimizer.owner.zero_grad()
    workload.one_by_one(model, forward, batches, next_batches)


def test_zero_grad_after_finalize_leaves_no_trace(ranks):
    plain = ranks(2).run(workload.train, "Adam", 2)
    discarded = ranks(2).run(workload.train, "Adam", 2, schedule=_discarded_round_first)
    workload.assert_same_bits(discarded, plain)


def test_finalize_may_come_many_times_in_a_step(ranks):
    results = ranks(3).run(workload.train, "Adam", 4, schedule=workload.finalize_every_microbatch)
    workload.assert_matches(results, workload.expected("Adam"))


def _accumulate_after_a_clip():
    table, embedding, optimizer = zero_table(1)
    (4 * embedding(ids(1, 2, 3, 4))).sum().backward()
    optimizer.clip_grad_norm_(1.0)
    embedding(ids(1, 2)).sum().backward()
    optimizer.step()
    return first_column(table, 1, 2, 3, 4)


def test_a_clip_does_not_reach_gradient_that_comes_after_it(ranks):
    assert ranks(2).run(_accumulate_after_a_clip) == [pytest.approx([-1.5, -1.5, -0.5, -0.5])] * 2


def test_zero_grad_keeps_a_live_graph():
    table, embedding, optimizer = zero_table()
    output = embedding(ids(1))
    embedding(ids(1, 2)).sum().backward()
    optimizer.zero_grad()
    output.sum().backward()
    optimizer.step()
    assert (table.num_rows(), first_column(table, 1)) == (1, [-1])


def test_a_zero_gradient_touches_a_row_but_padding_and_a_bare_forward_do_not():
    table, embedding, optimizer = zero_table()
    (0 * de.Embedding(table, padding_idx=2)(ids(1, 2))).sum().backward()
    embedding(ids(3))
    optimizer.step()
    assert table.contains(ids(1, 2, 3)).tolist() == [True, False, False]


@pytest.mark.parametrize("ending", ["step", "write", "erase"])
def test_backward_through_an_ended_step_raises(ending):
    table, embedding, optimizer = zero_table()
    output = embedding(ids(1))
    endings = {
        "step": optimizer.step,
        "write": lambda: table.write(ids(5), torch.ones(1, 2)),
        "erase": lambda: table.erase(ids(5)),
    }
    endings[ending]()
    with pytest.raises(de.TableError, match="'t': backward reached a lookup from before"):
        output.sum().backward()


def test_evaluation_in_inference_mode_does_not_stop_training():
    table, embedding, optimizer = zero_table()
    with torch.inference_mode():
        embedding(torch.arange(1000))
        table.write(torch.arange(1000), torch.ones(1000, 2))
    embedding(ids(1)).sum().backward()
    optimizer.step()
    assert first_column(table, 1, 2) == [0, 1]


def _recompute(reentrant, tensor_input):
    table, embedding, optimizer = zero_table()
    scale, keys = torch.ones((), requires_grad=True), ids(1, 1)
    if tensor_input:
        output = checkpoint(lambda s: embedding(keys) * s, scale, use_reentrant=reentrant)
    else:
        output = checkpoint(embedding, keys, use_reentrant=reentrant) * scale
    output.sum().backward()
    return error_of(optimizer.step) or first_column(table, 1)


@pytest.mark.parametrize(
    ("reentrant", "tensor_input"), [(True, True), (False, True), (False, False)]
)
def test_a_recomputed_lookup_counts_once(ranks, reentrant, tensor_input):
    assert ranks(2).run(_recompute, reentrant, tensor_input) == [[-2]] * 2


def test_a_recomputed_region_of_ids_alone_raises(ranks):
    for message in ranks(2).run(_recompute, True, False):
        assert "'t': it was looked up in a recomputed" in message


def test_zero_grad_on_an_ancestor_skips_a_bad_batch():
    table, embedding, optimizer = zero_table()
    (embedding(ids(1, 2)) * torch.nan).sum().backward()
    torch.nn.Sequential(embedding).zero_grad()
    embedding(ids(1)).sum().backward()
    optimizer.step()
    assert (table.num_rows(), first_column(table, 1)) == (1, [-1])


def test_a_lookup_without_grad_inside_a_recomputed_region_owes_no_backward():
    table, embedding, optimizer = zero_table()
    one, two = ids(1), ids(2)

    def region(scale):
        with torch.no_grad():
            negatives = embedding(two)
        return (embedding(one) + negatives) * scale

    checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=True).sum().backward()
    optimizer.step()
    assert first_column(table, 1, 2) == [-1, 0]


def _no_memory_for_arriving_gradients():
    table, embedding, optimizer = zero_table()
    keys = torch.arange(1000 * dist.get_rank())
    embedding(keys).sum().backward()

    def greedy(size, dtype, device):
        return memory.allocate(2**60, dtype, device)

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 0:
            patch.setattr(working_set, "allocate", greedy)
        de.finalize_embedding_grads(embedding)
    messages, rows = [error_of(optimizer.step) for _ in range(2)], table.num_rows()
    optimizer.zero_grad()
    embedding(keys).sum().backward()
    optimizer.step()
    return messages, rows, table.num_rows()


def test_a_gradient_that_could_not_be_stored_stops_the_step_on_all_ranks(ranks):
    for messages, before, after in ranks(2).run(_no_memory_for_arriving_gradients):
        assert all("'t': part of its gradient was lost" in message for message in messages)
        assert (before, after) == (0, 1000)
