"""Backward is silent, and a row crosses the wire once a step in each direction."""

import torch

import megatron_dynemb as de
from tests import workload
from tests.probes import kinds, traffic, zero_table


def _phases(exchange=None):
    rank, world = workload.rank_and_world()
    model = workload.Model(workload.make_tables(exchange=exchange))
    optimizer = de.EmbeddingOptimizer(model)
    log = {"forward": [], "backward": []}
    for i in range(4):
        with traffic() as calls:
            loss = model(*workload.batch(0, 4 * rank + i, 4 * world))
        log["forward"].append(kinds(calls))
        with traffic() as calls:
            loss.backward()
        log["backward"] += kinds(calls)
    with traffic() as calls:
        de.finalize_embedding_grads(model)
    log["finalize"] = kinds(calls)
    with traffic() as calls:
        optimizer.step()
    return log | {"step": kinds(calls)}


def test_collectives_of_four_features_on_two_tables_over_four_microbatches(ranks):
    for log in ranks(2).run(_phases):
        assert log == {
            "forward": [["handshake", "keys", "rows"]] * 4,
            "backward": [],
            "finalize": ["handshake", "gradients"],
            "step": ["handshake"],  # that every rank has the memory for its new rows
        }


def test_immediate_exchange_sends_in_each_backward(ranks):
    for log in ranks(2).run(_phases, de.Exchange(mode="immediate")):
        assert log["backward"] == ["handshake", "gradients"] * 4
        assert log["finalize"] == ["handshake"]


def test_with_no_bucket_each_table_goes_alone(ranks):
    for log in ranks(2).run(_phases, de.Exchange(bucket_bytes=0)):
        assert log["finalize"] == ["handshake", "gradients"] * 2


def _bytes_by_kind(microbatches, exchange):
    table, embedding, optimizer = zero_table(32, exchange=exchange)
    with traffic() as calls:
        for _ in range(microbatches):
            embedding(torch.arange(1000)).sum().backward()
            with torch.no_grad():
                embedding(torch.arange(1000))  # reads what the step has fetched
        optimizer.step()
    sizes = {kind: [c.sent_bytes for c in calls if c.kind == kind] for kind in kinds(calls)}
    return sizes, table.stats(local=True)


def test_a_row_crosses_once_however_many_microbatches_use_it(ranks):
    for sizes, stats in ranks(2).run(_bytes_by_kind, 8, de.Exchange()):
        own, remote = stats.rows, 1000 - stats.rows
        assert sizes["keys"] == [remote * 8]
        assert sizes["rows"] == [own * 128]
        assert sizes["gradients"] == [remote * (16 + 128)]
        assert stats.bytes_sent == remote * 8 + own * 128 + remote * (16 + 128)
        assert (stats.ids, stats.distinct_ids, stats.inserts) == (8000, 1000, own)


def test_bfloat16_halves_the_gradient_rows(ranks):
    for sizes, stats in ranks(2).run(_bytes_by_kind, 1, de.Exchange(dtype=torch.bfloat16)):
        assert sizes["gradients"] == [(1000 - stats.rows) * (16 + 64)]


def test_buckets_bound_each_message(ranks):
    for sizes, stats in ranks(2).run(_bytes_by_kind, 1, de.Exchange(bucket_bytes=10_000)):
        assert sum(sizes["gradients"]) == (1000 - stats.rows) * (16 + 128)
        assert 5_000 < max(sizes["gradients"]) <= 10_000 + 144
