import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from megatron_dynemb.train import bag_routing
from tests import workload
from tests.probes import error_of, first_column, ids, kinds, traffic, zero_table

SHARDINGS = {
    "row-wise": de.RowWise(),
    "table-wise": de.TableWise(),
    "table-row-wise": de.TableRowWise(ranks_per_host=2),
    "2D": de.RowWise(group_size=2),
}
OWNER = de.Exchange(pooling="owner")


@pytest.mark.parametrize(("world", "name"), [(3, "row-wise"), *((4, name) for name in SHARDINGS)])
def test_rows_match_the_oracle_with_uneven_batches(ranks, world, name):
    options = {"exchange": OWNER, "shardings": [SHARDINGS[name]] * 2, "uneven": True}
    workload.assert_matches(
        ranks(world).run(workload.train, "Adam", 2, **options), workload.expected("Adam")
    )


@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        ({"mode": "immediate"}, workload.all_forwards_first),
        ({"bucket_bytes": 0}, workload.look_ahead),
        ({"working_set_bytes": 0}, workload.all_forwards_first),
        ({}, workload.finalize_every_microbatch),
    ],
)
def test_with_exchange_options(ranks, options, schedule):
    exchange = de.Exchange(pooling="owner", **options)
    results = ranks(2).run(workload.train, "Adam", 3, exchange=exchange, schedule=schedule)
    workload.assert_matches(results, workload.expected("Adam"))


def _one_step(pooling, length, mode="sum", weights=None, dim=64):
    """Only rank 0's bags have this length. Returns whether rows were fetched, and the traffic."""
    table, _, optimizer = zero_table(dim, exchange=de.Exchange(pooling=pooling))
    keys = torch.arange(4 * (length if dist.get_rank() == 0 else 1)).view(4, -1)
    weights = None if weights is None else torch.ones(keys.shape, requires_grad=weights)
    output = de.EmbeddingBag(table, mode=mode)(keys, None, weights)
    with traffic() as backward:
        output.sum().backward()
    with traffic() as finalize:
        optimizer.step()
    return "gradients" in kinds(finalize), backward, table.stats().bytes_sent


@pytest.mark.parametrize(
    ("arguments", "fetches"),
    [
        (("auto", 15), True),
        (("auto", 16), False),
        (("rows", 200), True),
        (("owner", 1), False),
        (("owner", 200, "max"), True),
        (("owner", 200, "sum", True), True),
        (("owner", 200, "sum", False), False),
    ],
    ids=str,
)
def test_all_ranks_choose_the_same_path_and_backward_sends_nothing(ranks, arguments, fetches):
    assert [result[:2] for result in ranks(2).run(_one_step, *arguments)] == [(fetches, [])] * 2


def test_long_bags_send_under_a_quarter_of_the_bytes(ranks):
    pooled, fetched = (ranks(4).run(_one_step, how, 200)[0][2] for how in ("owner", "rows"))
    assert 0 < pooled < fetched / 4


def _collectives(num_tables, sharding):
    tables = [de.Table(f"t{t}", 4, sharding=sharding, exchange=OWNER) for t in range(num_tables)]
    model = de.EmbeddingCollection({t.name: de.EmbeddingBag(t) for t in tables})
    de.shard(model)
    with traffic() as forward:
        outputs = model(dict.fromkeys(model, torch.arange(12).view(3, 4)))
    with traffic() as backward:
        sum(outputs.values()).sum().backward()
    with traffic() as finalize:
        de.finalize_embedding_grads(model)
    return kinds(forward), kinds(backward), kinds(finalize)


@pytest.mark.parametrize("name", ["row-wise", "table-wise"])
@pytest.mark.parametrize("num_tables", [1, 12])
@pytest.mark.parametrize("world", [2, 4])
def test_collectives_do_not_depend_on_ranks_or_tables(ranks, world, num_tables, name):
    expected = ["handshake", "keys", "rows"], [], ["handshake", "rows", "handshake"]
    assert ranks(world).run(_collectives, num_tables, SHARDINGS[name]) == [expected] * world


def _in_buckets(bucket_bytes):
    exchange = de.Exchange(pooling="owner", bucket_bytes=bucket_bytes)
    table, _, optimizer = zero_table(5, exchange=exchange, sharding=de.TableWise(rank=0))
    output = de.EmbeddingBag(table, mode="sum")(torch.arange(20).view(10, 2))
    output.backward(torch.arange(50.0).view(10, 5))
    with traffic() as calls:
        optimizer.step()
    sizes = [call.sent_bytes for call in calls if call.kind == "rows"]
    return sizes, table.read(torch.arange(20)).tolist()


def test_buckets_bound_each_message_and_change_no_row(ranks):
    (whole, rows), (buckets, same) = (ranks(2).run(_in_buckets, size)[1] for size in (None, 64))
    assert whole == [200] and buckets == [48, 52, 48, 52] and same == rows


def _too_many_ids():
    bag = de.EmbeddingBag(de.Table("t", 2, exchange=OWNER))
    de.shard(bag)
    with mock.patch.object(bag_routing, "MAX_IDS_AND_BAGS", 10):
        return [error_of(bag, torch.arange(9 + n * dist.get_rank())[None]) for n in (1, 0)]


def test_a_lookup_too_large_for_the_handshake_raises_on_all_ranks(ranks):
    for refused, accepted in ranks(2).run(_too_many_ids):
        assert "at most 10 ids and bags, not 11" in refused and accepted is None


def _details(sharding):
    rank = dist.get_rank()
    table, _, optimizer = zero_table(
        1, exchange=OWNER, eviction=de.CustomScore(), sharding=sharding
    )
    table.write(torch.arange(1, 9), torch.arange(1.0, 9)[:, None])
    bag = de.EmbeddingBag(table, mode="mean", padding_idx=0, include_last_offset=True)
    keys, offsets = ids(1, 0, 2, 3, 6, 0, 8), ids(0, 5, 5, 6)
    refused = error_of(bag, keys, offsets.flip(0) if rank else offsets, scores=keys)
    with torch.no_grad():
        evaluated = bag(keys, offsets)
    output = bag(keys, offsets, scores=10 * keys)
    unused = bag(ids(20), ids(0, 1), scores=ids(1))
    negatives = bag(ids(8, 21), ids(0, 2), count=False)
    unused.sum().backward()
    optimizer.zero_grad()
    if rank == 0:  # the other rank's bags run no backward
        (8 * output.sum() + 4 * negatives.sum()).backward()
    optimizer.step()
    with de.join(bag), torch.no_grad():
        joined = [bag(keys, offsets)[0].item() for _ in range(rank)]
    assert "offsets must start at 0" in refused and torch.equal(evaluated, output)
    rows = first_column(table, 1, 2, 3, 6, 8)
    return output[:, 0].tolist(), rows, table.scores(ids(6, 8)).tolist(), table.num_rows(), joined


@pytest.mark.parametrize("sharding", [de.RowWise(), de.TableWise(rank=0), de.TableWise(rank=1)])
def test_padding_scores_unused_outputs_errors_and_join(ranks, sharding):
    expected = [3, 0, 0], [0, 1, 2, 5, 7], [60, 0], 8
    assert ranks(2).run(_details, sharding) == [(*expected, []), (*expected, [2])]


def _random_training(pooling, seed):
    """Ranks differ in their bags, their padding and weights, and the outputs that they use."""
    rank, world = dist.get_rank(), dist.get_world_size()
    shared, own = random.Random(seed), random.Random(seed * 10 + rank)
    shardings = [de.RowWise(), *(de.TableWise(rank=r) for r in range(world))]
    exchange = de.Exchange(pooling=pooling, bucket_bytes=shared.choice([None, 0, 200]))
    options = {"init": de.Constant(), "optimizer": de.SGD(lr=world), "exchange": exchange}
    tables = [
        de.Table(f"t{i}", shared.choice([1, 5, 16]), sharding=shared.choice(shardings), **options)
        for i in range(4)
    ]
    paddings = {f"f{i}": own.choice([None, 0, -3]) for i in range(7)}
    model = de.EmbeddingCollection(
        {
            name: de.EmbeddingBag(shared.choice(tables), mode="sum", padding_idx=padding)
            for name, padding in paddings.items()
        }
    )
    optimizer, outputs = de.EmbeddingOptimizer(model), []

    def draw(count):
        return ids(*(own.randrange(-3, 9) for _ in range(count)))

    def bags():
        if own.random() < 0.2:
            return draw(6).view(2, 3)
        offsets = ids(0, *(own.randrange(4) for _ in range(own.randrange(4)))).cumsum(0)
        count = int(offsets[-1]) + own.randrange(2)  # the last id may be in no bag
        return de.Jagged(draw(count), offsets, own.choice([None, draw(count).float()]))

    for _ in range(2):
        for _ in range(2):
            pooled = list(model({name: bags() for name in paddings}).values())
            outputs += [each.detach() for each in pooled]
            if used := [each for each in pooled if own.random() < 0.7]:
                torch.autograd.backward(used, [draw(u.numel()).float().view_as(u) for u in used])
        optimizer.step()
    keys, tables = torch.arange(-3, 9), [model[name].table for name in model]
    return outputs, [(table.contains(keys), table.read(keys)) for table in tables]


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_features_and_owners_gives_what_fetching_does(ranks, seed):
    pool = ranks(2 + seed % 2)
    pooled, fetched = (pool.run(_random_training, how, seed) for how in ("owner", "rows"))
    torch.testing.assert_close(pooled, fetched, rtol=1e-6, atol=1e-4)
    assert any(rows.any() for _, rows in pooled[0][1])


def _uses_after_backwards(sharding):
    table, _, optimizer = zero_table(
        1, exchange=OWNER, sharding=sharding, eviction=de.LFU(), capacity=100
    )
    loss = de.EmbeddingBag(table, mode="sum")(torch.arange(8)[None]).sum()
    loss.backward(retain_graph=True)
    optimizer.zero_grad()
    for _ in range(2 + dist.get_rank()):
        loss.backward(retain_graph=True)
    de.finalize_embedding_grads(table)
    loss.backward()
    optimizer.step()
    return table.scores(torch.arange(8)).tolist(), first_column(table, *range(8))


@pytest.mark.parametrize("sharding", [de.RowWise(), de.TableWise()])
def test_each_backward_through_a_bag_is_a_use_whoever_owns_the_key(ranks, sharding):
    assert ranks(2).run(_uses_after_backwards, sharding) == [([7] * 8, [-3.5] * 8)] * 2


def _lookup(modes, features):
    table = de.Table("t", 2, exchange=OWNER)
    model = de.EmbeddingCollection({f: de.EmbeddingBag(table, mode=m) for f, m in modes.items()})
    de.shard(model)
    with traffic() as calls:
        error = error_of(model, dict.fromkeys(features[dist.get_rank()], ids(1, 2)[None]))
    return error or kinds(calls).count("handshake")


def test_ranks_vote_only_if_some_feature_is_not_pooled(ranks):
    modes = {"a": "sum", "b": "mean", "c": "max"}
    assert ranks(2).run(_lookup, modes, ["ab", "ab"]) == [1, 1]
    assert ranks(2).run(_lookup, modes, ["ac", "ac"]) == [4, 4]


def test_ranks_that_pool_different_features_raise(ranks):
    for message in ranks(2).run(_lookup, {"a": "sum", "b": "sum"}, ["a", "b"]):
        assert "rank 0 reached lookup of table 't', pooling ['a']" in message


def _narrow_wire():
    exchange = de.Exchange(pooling="owner", dtype=torch.bfloat16)
    table, _, optimizer = zero_table(1, exchange=exchange, sharding=de.TableWise())
    de.EmbeddingBag(table)(ids(7)[None]).backward(torch.tensor([[0.1]]))
    optimizer.step()
    return first_column(table, 7)


def test_only_gradients_that_travel_are_rounded_to_the_wires_type(ranks):
    value = torch.tensor(0.1)
    assert ranks(2).run(_narrow_wire) == [[-float(value + value.bfloat16()) / 2]] * 2


def _two_wire_types():
    options = {"init": de.Constant(), "optimizer": de.SGD(lr=2), "sharding": de.TableWise(rank=0)}
    tables = [
        de.Table(name, 1, exchange=de.Exchange(pooling="owner", dtype=dtype), **options)
        for name, dtype in (("narrow", torch.bfloat16), ("wide", torch.float32))
    ]
    model = de.EmbeddingCollection({table.name: de.EmbeddingBag(table) for table in tables})
    optimizer = de.EmbeddingOptimizer(model)
    outputs = model(dict.fromkeys(model, ids(dist.get_rank())[None]))
    (0.1 * sum(outputs.values())).sum().backward()
    optimizer.step()
    return [first_column(table, 1)[0] for table in tables]


def test_each_table_of_a_lookup_keeps_its_wires_type(ranks):
    value = torch.tensor(-0.1)
    assert ranks(2).run(_two_wire_types) == [[float(value.bfloat16()), float(value)]] * 2
