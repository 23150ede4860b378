"""The optimizer's dense state is the stock chain's, so dense checkpoints stay interchangeable."""

import copy

import torch

from tests.mcore.cases import ITEMS, Case, each
from tests.mcore.job import Job, StockChain

PLAIN = {"use_distributed_optimizer": False}


def plain(state):
    """A copy that `==` can compare."""
    if isinstance(state, dict):
        return {key: plain(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [plain(value) for value in state]
    return (state.shape, state.tolist()) if isinstance(state, torch.Tensor) else state


def dense_part(state):
    if isinstance(state, list):
        return [plain(child) for child in state if "dynemb_tables" not in child]
    return plain({key: value for key, value in state.items() if key != "dynemb_tables"})


def dense_states(case):
    """With frozen tables, Megatron's own optimizer takes the same dense steps as ours."""
    states = []
    for kind in (StockChain, Job):
        job = kind(case)
        job.step()
        states.append(dense_part(job.optimizer.state_dict()))
    saved = copy.deepcopy(job.optimizer.state_dict())
    job.step()
    job.optimizer.load_state_dict(saved)
    return *states, dense_part(job.optimizer.state_dict())


@each(
    {
        "distributed": Case(dp=2, features=(ITEMS,), frozen=("items",)),
        "plain_with_experts": Case(dp=2, ep=2, features=(ITEMS,), frozen=("items",), ddp=PLAIN),
    }
)
def test_dense_state_is_the_stock_chains(megatron, case):
    for theirs, ours, reloaded in megatron(2).run(dense_states, case):
        assert ours == theirs
        assert reloaded == theirs
