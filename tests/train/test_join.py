import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests import workload
from tests.probes import error_of, ids, zero_table


def _evaluate(batches_by_rank, with_grad):
    rank, _ = workload.rank_and_world()
    tables = workload.make_tables(exchange=de.Exchange(working_set_bytes=0))
    model = workload.Model(tables)
    de.shard(model)
    tables["tags"].write(workload.KEYS, torch.linspace(-1, 1, 5 * len(workload.KEYS)).view(-1, 5))
    first, total = sum(batches_by_rank[:rank]), 0.0
    with de.join(model), torch.set_grad_enabled(with_grad):
        for i in range(first, first + batches_by_rank[rank]):
            total += model(*workload.batch(i)).item() + tables["items"].read(ids(i)).sum().item()
    return total, tables["tags"].num_rows() + tables["items"].num_rows()


@pytest.mark.parametrize("with_grad", [False, True])
def test_three_five_and_no_batches_give_the_one_process_metric(ranks, with_grad):
    results = ranks(3).run(_evaluate, [3, 5, 0], with_grad)
    alone, rows = _evaluate([8], with_grad)
    assert sum(total for total, _ in results) == pytest.approx(alone, rel=1e-6)
    assert [count for _, count in results] == [rows] * 3


def _misuse(action):
    _, embedding, optimizer = zero_table()

    def body():
        with de.join(embedding):
            if dist.get_rank() == 0:
                optimizer.step() if action == "step" else embedding(torch.ones(1))

    return error_of(body)


@pytest.mark.parametrize(("action", "text"), [("step", "no more batches"), ("bad ids", "float32")])
def test_a_rank_that_has_joined_raises_with_the_others(ranks, action, text):
    for message in ranks(2).run(_misuse, action):
        assert text in message


def _own_exception():
    _, embedding, _ = zero_table()
    try:
        with de.join(embedding):
            embedding(ids(1)) if dist.get_rank() == 0 else {}["batch"]
    except (de.TableError, KeyError) as error:
        return repr(error)


def test_an_exception_in_the_block_reaches_the_others(ranks):
    other, own = ranks(2).run(_own_exception)
    assert own == "KeyError('batch')" and own in other and "(on rank 1)" in other
