"""Every placement gives the oracle's rows, with uneven batches."""

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests import workload
from tests.probes import error_of, first_column, ids, zero_table

ANY_WORLD = {
    "row-wise": (de.RowWise(), de.RowWise()),
    "table-wise": (de.TableWise(), de.TableWise(rank=2)),
    "column-wise": (de.ColumnWise(), de.ColumnWise(parts=2)),
    "replicated": (de.Replicated(), de.Replicated()),
    "mixed": (de.ColumnWise(), de.TableRowWise()),
    "partly replicated": (de.Replicated(), de.TableWise()),
}
FOUR_RANKS = {
    "table-row-wise": (de.TableRowWise(ranks_per_host=2),) * 2,
    "2D": (de.RowWise(group_size=2), de.RowWise(group_size=2)),
    "2D, mixed": (de.ColumnWise(group_size=2), de.TableWise(group_size=2)),
    "2D beside 1D": (de.RowWise(group_size=2), de.RowWise()),
}
LAYOUTS = ANY_WORLD | FOUR_RANKS


@pytest.mark.parametrize("rule", ["Adam", "RowWiseAdagrad"])
@pytest.mark.parametrize(("world", "name"), [(3, n) for n in ANY_WORLD] + [(4, n) for n in LAYOUTS])
def test_rows_match_the_oracle(ranks, world, name, rule):
    results = ranks(world).run(workload.train, rule, 1, shardings=LAYOUTS[name], uneven=True)
    workload.assert_matches(results, workload.expected(rule))


OPTIONS = {
    "buckets": {"exchange": de.Exchange(bucket_bytes=300)},
    "a bound": {
        "exchange": de.Exchange(working_set_bytes=500),
        "schedule": workload.all_forwards_first,
    },
    "prefetch": {"schedule": workload.look_ahead},
    "finalize twice": {"schedule": workload.finalize_every_microbatch},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["mixed", "2D, mixed", "partly replicated"])
def test_with_exchange_options(ranks, name, option):
    results = ranks(4).run(workload.train, "SGD", 3, shardings=LAYOUTS[name], **OPTIONS[option])
    workload.assert_matches(results, workload.expected("SGD"))


def _sixteen_bits(sharding):
    options = {"optimizer": de.SGD(lr=2**-12), "storage": de.Storage(dtype=torch.bfloat16)}
    table = de.Table("t", 7, sharding=sharding, init=de.Normal(std=1), **options)
    embedding = de.Embedding(table)
    optimizer, keys = de.EmbeddingOptimizer(embedding), torch.arange(100)
    first = embedding(keys)
    first.sum().backward()
    optimizer.step()
    return first.detach(), table.read(keys)


def test_columns_are_initialised_and_rounded_by_their_place_in_the_whole_row(ranks):
    expected = _sixteen_bits(de.RowWise())
    assert not torch.equal(*expected)
    for rows in ranks(2).run(_sixteen_bits, de.ColumnWise()):
        torch.testing.assert_close(rows, expected, rtol=0, atol=0)


def _access(sharding):
    rank = dist.get_rank()
    table, embedding, optimizer = zero_table(3, sharding=sharding, eviction=de.LRU())
    rows = torch.tensor([[1.0, 2, 3]] * 2) * (rank + 1)
    table.write(ids(7, 10 + rank), rows, scores=ids(rank + 5, 0))
    table.erase(ids(11) if rank == 3 else ids())
    embedding(ids(7)).sum().backward()
    optimizer.step()
    asked = ids(7, 11, 13)
    stats = table.stats()
    seen = table.read(asked).tolist(), table.contains(asked).tolist(), table.scores(ids(7)).item()
    return *seen, table.num_rows(), stats.rows, stats.hits


@pytest.mark.parametrize("sharding", [layout[0] for layout in LAYOUTS.values()], ids=str)
def test_reading_and_writing(ranks, sharding):
    rows = [[0, 1, 2], [0, 0, 0], [4, 8, 12]]
    assert ranks(4).run(_access, sharding) == [(rows, [True, False, True], 5, 4, 4, 1)] * 4


def _placements():
    tables = [
        de.Table("big", 64, sharding=de.TableWise()),
        de.Table("named", 48, sharding=de.TableWise(rank=0)),
        de.Table("small", 8, sharding=de.TableWise()),
        de.Table("smaller", 4, sharding=de.TableWise()),
        de.Table("host", 2, sharding=de.TableRowWise(ranks_per_host=2)),
        de.Table("wide", 5, capacity=100, sharding=de.ColumnWise(parts=2, group_size=2)),
    ]
    model = torch.nn.ModuleList(map(de.Embedding, tables))
    de.shard(model)
    for table in tables:
        table.write(torch.arange(50), torch.arange(table.dim).float().expand(50, -1))
    local = {table.name: [rows[0].tolist() for _, rows in table.local_rows()] for table in tables}
    return repr(model).replace(", with shared memory", ""), local, tables[-1].local_columns


def test_tables_are_balanced_and_printing_shows_where_they_live(ranks):
    texts, local, columns = zip(*ranks(4).run(_placements), strict=True)
    holders = {name: [rank for rank in range(4) if local[rank][name]] for name in local[0]}
    balanced = {"big": [1], "named": [0], "small": [2], "smaller": [3], "host": [2, 3]}
    assert holders == balanced | {"wide": [0, 1, 2, 3]}
    assert [each["wide"] for each in local] == [[[0, 1]], [[2, 3, 4]]] * 2
    assert columns == (range(2), range(2, 5)) * 2
    assert "TableWise(rows on rank 1)" in texts[3] and "TableRowWise(rows on ranks 2-3)" in texts[3]
    assert "(columns 0:2 on rank 2, 2:5 on rank 3, one of 2 exact replicas)" in texts[3]


@pytest.mark.parametrize(
    ("sharding", "text"),
    [
        (de.RowWise(group_size=2), "group_size=2 does not divide its 3 ranks"),
        (de.TableWise(rank=3), "rank=3, but its shard group has ranks 0 to 2"),
        (de.TableRowWise(host=1), "host=1, but its shard group has hosts 0 to 0"),
        (de.TableRowWise(ranks_per_host=2), "ranks_per_host=2 does not divide its 3 ranks"),
        (de.ColumnWise(parts=4), "parts=4, but its shard group has 3 ranks"),
    ],
)
def test_a_placement_that_does_not_fit_raises_on_every_rank(ranks, sharding, text):
    assert ranks(3).run(error_of, zero_table, 8, sharding=sharding) == [f"table 't': {text}"] * 3


def _mixed_groups(action):
    shardings = de.RowWise(), de.ColumnWise(group_size=2), de.Replicated()
    parts = {str(i): zero_table(name=str(i), sharding=s) for i, s in enumerate(shardings)}
    collection = de.EmbeddingCollection({name: part[1] for name, part in parts.items()})
    for table, _, _ in parts.values():
        table.write(ids(1), torch.ones(1, 2))
    features = dict.fromkeys(parts, de.Jagged(torch.arange(9), ids(0, 9)))
    if action == "join":
        with de.join(collection), torch.no_grad():
            outputs = [collection(features) for _ in range(dist.get_rank())]
        return sum(each.values.sum().item() for output in outputs for each in output.values())
    bad = {**features, "2": de.Jagged(ids(1), ids(0, 2))}
    message = error_of(collection, bad if dist.get_rank() == 3 else features)
    return message, first_column(parts["1"][0], 1)


def test_join_serves_several_shard_groups_at_once(ranks):
    assert ranks(4).run(_mixed_groups, "join") == [0, 6, 12, 18]


def test_bad_input_for_a_local_table_raises_on_all_ranks_of_the_collection(ranks):
    for message, row in ranks(4).run(_mixed_groups, "bad input"):
        assert "table '2': in '2', offsets[1] is 2" in message and row == [1]
