"""The lookup of a prefetch's handle gives what its input would, and sends nothing."""

import weakref

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests import workload
from tests.probes import error_of, first_column, kinds, traffic, zero_table

A, B = torch.arange(100), torch.arange(50, 150)


def _train_through_handles(exchange):
    handles = []

    def schedule(model, forward, batches, next_batches):
        if not handles:
            handles.append(model.sparse.prefetch(batches[0][0]))
        for i, (_, target) in enumerate(batches):
            last = i + 1 == len(batches)
            upcoming = next_batches[0] if last else batches[i + 1]
            handles.append(model.sparse.prefetch(upcoming[0], next_step=last))
            forward(handles.pop(0), target, last).backward()

    return workload.train("Adam", 4, schedule=schedule, exchange=exchange)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("options", [{}, {"working_set_bytes": 2000}, {"pooling": "owner"}])
def test_training_through_handles_matches_the_oracle(ranks, world, options):
    results = ranks(world).run(_train_through_handles, de.Exchange(**options))
    workload.assert_matches(results, workload.expected("Adam"))


def _two_steps(sharding):
    table, embedding, optimizer = zero_table(8, sharding=sharding)
    now, later = embedding.prefetch(A), embedding.prefetch(B, next_step=True)
    with traffic() as calls:
        embedding(now).sum().backward()
    optimizer.step()
    with traffic() as later_calls:
        rows = embedding(later)
        rows.sum().backward()
    optimizer.step()
    return calls + later_calls, rows[:, 0].tolist(), first_column(table, 0, 50, 100)


@pytest.mark.parametrize("sharding", [de.RowWise(), de.ColumnWise(), de.Replicated()], ids=repr)
def test_a_handle_sends_nothing_in_this_step_or_the_next(ranks, sharding):
    for calls, rows, final in ranks(2).run(_two_steps, sharding):
        assert calls == []
        assert rows == [-1] * 50 + [0] * 50
        assert final == [-1, -2, -1]


def _outdated(by):
    table, embedding, optimizer = zero_table()
    with torch.set_grad_enabled(by != "no_grad"):
        handle = embedding.prefetch(A)
    if by == "write":
        table.write(A, -torch.ones(100, 2))
    else:
        embedding(A).sum().backward()
        optimizer.step()
    with traffic() as calls:
        rows = embedding(handle)
    return kinds(calls), set(rows[:, 0].tolist())


@pytest.mark.parametrize("by", ["step", "write", "no_grad"])
def test_a_handle_without_valid_rows_makes_an_ordinary_lookup(ranks, by):
    assert ranks(2).run(_outdated, by) == [(["handshake", "keys", "rows"], {-1})] * 2


def _misused(how):
    """Rank 0 misuses the handle, and makes no collective call that the other does not."""
    table, embedding, optimizer = zero_table()
    keys = A.clone()
    handle, misusing = embedding.prefetch(keys), dist.get_rank() == 0
    if misusing and how == "changed in place":
        keys += 1
    module = de.Embedding(table) if misusing and how == "the module that made it" else embedding
    with traffic() as calls:
        at_once = error_of(module, handle, count=not (misusing and how == "no other argument"))
    return calls, at_once, error_of(optimizer.step)


@pytest.mark.parametrize(
    "how", ["changed in place", "the module that made it", "no other argument"]
)
def test_misuse_of_a_handle_fails_the_step_on_all_ranks(ranks, how):
    calls, at_once, in_the_step = zip(*ranks(2).run(_misused, how), strict=True)
    assert calls == ([], [])
    assert [error is not None for error in at_once] == [how != "changed in place", False]
    assert all(how in error for error in in_the_step)


def _freed_between():
    _, embedding, _optimizer = zero_table(exchange=de.Exchange(working_set_bytes=100))
    handle = embedding.prefetch(A)
    rows = weakref.ref(embedding.table._sharded.step.working_set.buffers[0])
    graph = embedding(handle)
    embedding.prefetch(B)
    with traffic() as calls:
        again = embedding(handle)
    return rows() is None, "rows" in kinds(calls), again.equal(graph)


def test_a_handle_and_its_graph_keep_no_rows_past_the_working_sets_bound(ranks):
    assert ranks(2).run(_freed_between) == [(True, True, True)] * 2


def test_a_handle_that_lacks_the_scores_of_its_table_is_refused():
    _, embedding, _optimizer = zero_table(capacity=1000, eviction=de.CustomScore())
    assert "needs scores" in error_of(embedding, embedding.prefetch(A))
    assert embedding(embedding.prefetch(A, scores=A)).shape == (100, 2)
