import pytest
import torch

import megatron_dynemb as de
from tests import workload
from tests.probes import asynchronous_transfers, first_column, kinds, traffic, zero_table

A, B = torch.arange(100), torch.arange(50, 150)


def _wrong_guesses(model, forward, batches, next_batches):
    model.sparse.prefetch(next_batches[0][0])
    model.sparse["last"].prefetch(batches[0][0]["last"], next_step=True)
    model.sparse["max"].prefetch(next_batches[1][0]["max"], next_step=True)
    model.sparse.prefetch(next_batches[0][0], next_step=True)
    workload.one_by_one(model, forward, batches, next_batches)


@pytest.mark.parametrize("bound", [None, 2000])
@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("schedule", [workload.look_ahead, _wrong_guesses])
def test_rows_match_the_oracle(ranks, schedule, world, bound):
    exchange = de.Exchange(working_set_bytes=bound)
    results = ranks(world).run(workload.train, "Adam", 4, schedule=schedule, exchange=exchange)
    workload.assert_matches(results, workload.expected("Adam"))


def _waits():
    _, embedding, _optimizer = zero_table(exchange=de.Exchange(shared_memory=False))
    with asynchronous_transfers() as started:
        embedding.prefetch(A)
        embedding.prefetch(B)
    waited = [[work.wait.called for work in started]]
    with traffic() as calls:
        for keys in (A, B):
            embedding(keys)
            waited.append([work.wait.called for work in started])
    return waited, kinds(calls)


def test_a_lookup_waits_for_its_own_rows_and_lets_later_ones_travel(ranks, device):
    # A device's stream is put behind the initial values before the second prefetch adds slots.
    in_stream_order = device.type != "cpu"
    for waited, calls in ranks(2).run(_waits):
        assert waited == [[in_stream_order, False], [True, False], [True, True]]
        assert calls == ["handshake", "handshake"]


def _across_a_step():
    _, embedding, optimizer = zero_table()
    embedding(A).sum().backward()
    with traffic() as before:
        embedding.prefetch(B, next_step=True)
    with traffic() as during:
        optimizer.step()
    with traffic() as after:
        rows = embedding(B)
    return kinds(before), kinds(during), kinds(after), rows[:, 0].tolist()


def test_the_next_steps_keys_go_early_and_its_rows_after_the_update(ranks):
    for before, during, after, rows in ranks(2).run(_across_a_step):
        assert before == ["handshake", "keys"]
        assert during == ["handshake", "gradients", "handshake", "rows"]
        assert after == ["handshake"]
        assert rows == [-1] * 50 + [0] * 50


def _changed_after_prefetch():
    table, embedding, optimizer = zero_table()
    embedding.prefetch(A, next_step=True)
    optimizer.step()
    table.write(A, torch.ones(100, 2))
    return embedding(A)[:, 0].tolist()


def test_a_write_discards_prefetched_rows(ranks):
    assert ranks(2).run(_changed_after_prefetch) == [[1] * 100] * 2


def _two_optimizers():
    parts = [zero_table(name=name) for name in "ab"]
    collection = de.EmbeddingCollection({table.name: module for table, module, _ in parts})
    inputs = {"a": A, "b": A}
    for _ in range(2):
        outputs = collection(inputs)
        sum(output.sum() for output in outputs.values()).backward()
        collection.prefetch(inputs, next_step=True)
        for _, _, optimizer in parts:
            optimizer.step()
    return [set(output[:, 0].tolist()) for output in outputs.values()], first_column(parts[1][0], 0)


def test_tables_of_two_optimizers_never_read_stale_rows(ranks):
    assert ranks(2).run(_two_optimizers) == [([{-1}, {-1}], [-2])] * 2
