"""The CUDA kernels against the CPU's and the oracle, at sizes chosen for their own edges."""

import contextlib

import pytest
import torch

import megatron_dynemb as de
from tests import devices, workload
from tests.emulation import device as emulation
from tests.emulation import scenarios
from tests.emulation.scenarios import KEYS, PADDING, assert_same_as_on_cpu, training
from tests.oracle import OracleTable, assert_rows_match
from tests.ranks import Ranks

WIDTHS = [1, 3, 4, 37, 64, 128, 130, 260]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Row-wise Adagrad sums over a row, in another order than the CPU.
ELEMENTWISE_RULES = ["SGD", "Adam", "Adagrad"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", WIDTHS)
def test_initial_values_outputs_and_updates_have_the_bits_of_the_cpu(accelerator, dim, dtype):
    for rule in ELEMENTWISE_RULES:
        assert_same_as_on_cpu(training, accelerator, dim, rule, dtype, learn_weights=rule == "SGD")


@pytest.mark.parametrize("rule", workload.RULES)
@pytest.mark.parametrize("dim", WIDTHS)
def test_training_reaches_the_oracle(accelerator, dim, rule):
    result = training(accelerator, dim, rule)
    oracle = OracleTable(KEYS, result["exact"][0], rule, **workload.RULES[rule])
    for ((features, upstream),) in scenarios.batches(dim):
        outputs = [oracle.embed(features["each"], PADDING)]
        for mode in ("sum", "mean", "max"):
            bags, padding = features[mode], None if mode == "mean" else PADDING
            options = {"mode": mode, "padding_idx": padding, "per_sample_weights": bags.weights}
            outputs.append(oracle.bag(bags.values, bags.offsets[:-1], **options))
        torch.autograd.backward(outputs, list(upstream))
        oracle.step()
    assert_rows_match(result["rows"], oracle.rows())


@pytest.mark.parametrize("shift", [1, 2, 3])
def test_gradients_that_are_not_aligned(accelerator, shift):
    assert_same_as_on_cpu(training, accelerator, 64, shift=shift, learn_weights=True)


@pytest.mark.parametrize("bags", [0, 1])
def test_empty_and_tiny_inputs(accelerator, bags):
    assert_same_as_on_cpu(training, accelerator, 5, bags=bags, learn_weights=True)


@pytest.mark.parametrize("dim", [4, 37])
def test_hot_keys_that_are_summed_in_three_levels(accelerator, dim):
    assert_same_as_on_cpu(scenarios.hot_keys, accelerator, dim)


@pytest.mark.parametrize(("dim", "dtype"), zip([6, 9, 8], DTYPES, strict=True), ids=str)
def test_long_bags_are_split_and_keep_the_order_of_their_sums(accelerator, dim, dtype):
    assert_same_as_on_cpu(scenarios.long_bags, accelerator, dim, dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_averages_are_rounded_alike_and_differently_in_each_step(accelerator, dtype):
    assert_same_as_on_cpu(scenarios.averages, accelerator, dtype)
    first, second = scenarios.averages(accelerator, dtype)
    assert first.equal(first.to(dtype).float())
    assert 0.2 < (first != second).float().mean() < 0.4  # a third, where the type has the range


def test_many_tables_in_one_lookup(accelerator):
    assert_same_as_on_cpu(scenarios.training_many_tables, accelerator)


def test_full_buckets(accelerator):
    assert_same_as_on_cpu(scenarios.full_buckets, accelerator)


def test_backward_after_the_working_set_was_freed(accelerator):
    exchange = de.Exchange(working_set_bytes=0)
    assert_same_as_on_cpu(training, accelerator, 6, calls=3, exchange=exchange)


@pytest.mark.parametrize("device_bytes", [0, 1000])
def test_rows_in_host_memory(accelerator, device_bytes):
    assert_same_as_on_cpu(training, accelerator, 6, device_bytes=device_bytes)


@pytest.mark.parametrize("admission", [None, de.MinFrequency(2, counters=100)], ids=["all", "some"])
@pytest.mark.parametrize("policy", [de.LRU(), de.LFU(), de.TTL(2), de.CustomScore()], ids=repr)
def test_eviction_through_many_refills(accelerator, policy, admission):
    assert_same_as_on_cpu(scenarios.eviction, accelerator, policy, admission)


@pytest.mark.parametrize("policy", [de.LFU(), de.TTL(32), de.CustomScore()], ids=repr)
def test_eviction_from_a_queue_that_lasts(accelerator, policy):
    assert_same_as_on_cpu(scenarios.lasting_queue, accelerator, policy)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_squares_of_a_part(accelerator, dtype):
    assert_same_as_on_cpu(scenarios.row_squares, accelerator, dtype)


def test_the_same_rows_change_tiers(accelerator):
    assert_same_as_on_cpu(scenarios.promotion, accelerator)
    assert scenarios.promotion(accelerator)[2] > 10


def test_inexact_sums_have_the_same_bits_in_every_order_of_threads(accelerator):
    results = []
    for seed in range(3):
        if accelerator.type == emulation.NAME:
            emulation.shuffle(seed)
        wide = training(accelerator, 130, "RowWiseAdagrad", torch.bfloat16, learn_weights=True)
        results.append([wide, scenarios.hot_keys(accelerator, exact=False)])
    scenarios.assert_same_bits(results[1:], results[:-1])


def _messages(device_type):
    device = devices.start(device_type, workload.rank_and_world()[0])
    for sharding in (de.RowWise(), de.ColumnWise(), de.Replicated()):
        for dim, dtype in ((7, torch.bfloat16), (130, torch.float32)):
            options = {"sharding": sharding, "exchange": de.Exchange(dtype=dtype, pooling="rows")}
            assert_same_as_on_cpu(training, device, dim, "Adam", dtype, **options)
    assert_same_as_on_cpu(scenarios.eviction, device, de.LRU(), steps=4)


def test_messages_of_odd_widths_between_ranks(accelerator):
    with contextlib.closing(Ranks(3)) as ranks:  # not the shared ones, since a device stays
        ranks.run(_messages, accelerator.type)
