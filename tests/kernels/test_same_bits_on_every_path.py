"""Batches large enough for many threads, on each instruction set that this CPU has."""

import functools

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb import kernels
from tests import workload
from tests.oracle import OracleTable, assert_rows_match, merge_rows, stored_rows

KEYS = torch.arange(9000) * 7919
CASES = [("Adam", 64), ("RowWiseAdagrad", 37), ("Adagrad", 16), ("SGD", 128)]


def make_table(rule, dim):
    optimizer = getattr(de, rule)(**workload.RULES[rule])
    return de.Table("t", dim, init=de.Normal(std=1), optimizer=optimizer)


def inputs(step, dim):
    """Ids, and upstream gradients in eighths: their sums are exact in any order."""
    generator = torch.Generator().manual_seed(step)
    keys = KEYS[torch.randint(len(KEYS), (3000, 4), generator=generator)]
    return keys, torch.randint(-8, 8, (3000, dim), generator=generator) / 8


def _train(rule, dim, path, threads, exact=False):
    before = kernels.instruction_set(), torch.get_num_threads()
    kernels.use_instruction_set(path)
    torch.set_num_threads(threads)
    try:
        table = make_table(rule, dim)
        modules = {mode: de.EmbeddingBag(table, mode=mode) for mode in ("sum", "mean", "max")}
        collection = de.EmbeddingCollection(modules | {"each": de.Embedding(table)})
        optimizer, seen = de.EmbeddingOptimizer(collection), []
        for step in range(2):
            keys, upstream = inputs(step, dim)
            outputs = collection(dict.fromkeys([*modules, "each"], keys))
            seen += [output.detach() for output in outputs.values()]
            outputs["each"] = outputs["each"].sum(1)
            torch.autograd.backward([*outputs.values()], [upstream * (1 if exact else 0.1)] * 4)
            seen.append(optimizer.clip_grad_norm_(torch.inf))
            optimizer.step()
        return stored_rows(table), [] if exact else seen
    finally:
        kernels.use_instruction_set(before[0])
        torch.set_num_threads(before[1])


@pytest.mark.cpu_only
@pytest.mark.parametrize("path", ["portable", "avx2", "avx512"])
@pytest.mark.parametrize(("rule", "dim"), CASES)
def test_instruction_sets_and_threads(rule, dim, path):
    if path not in kernels.instruction_sets():
        pytest.skip(f"this CPU lacks {path}")
    same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    same(_train(rule, dim, path, 4), _train(rule, dim, "portable", 1))


@pytest.mark.parametrize(("rule", "dim"), CASES)
def test_threads_on_two_ranks_reach_the_oracle(ranks, rule, dim):
    results = ranks(2).run(_train, rule, dim, kernels.instruction_set(), 2, exact=True)
    oracle = OracleTable(KEYS, make_table(rule, dim).read(KEYS), rule, **workload.RULES[rule])
    for step in range(2):
        keys, upstream = inputs(step, dim)
        outputs = [oracle.bag(keys, mode=mode) for mode in ("sum", "mean", "max")]
        torch.autograd.backward([*outputs, oracle.embed(keys).sum(1)], [upstream] * 4)
        oracle.step()
    assert_rows_match(merge_rows([rows for rows, _ in results]), oracle.rows())


def test_the_fastest_path_is_chosen_and_a_missing_one_is_refused():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    assert kernels.instruction_set() == (capability if "avx" in capability else "portable")
    with pytest.raises(ValueError, match="not 'sse9'"):
        kernels.use_instruction_set("sse9")
