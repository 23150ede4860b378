import pytest
import torch
from torch import nn

import megatron_dynemb as de
from megatron_dynemb.nn import step_guard
from tests.probes import error_of, ids


def make_model():
    return nn.Sequential(de.Embedding(de.Table("items", 2)), nn.Linear(2, 1))


def train(model, steps):
    dense = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        model(ids(1)).sum().backward()
        dense.step()


def test_a_dense_optimizer_alone_raises_at_its_first_step():
    with pytest.raises(de.TableError, match=r"'items'.*no optimizer steps it.*EmbeddingOptimizer"):
        train(make_model(), 1)


def test_an_optimizer_that_is_never_stepped_raises():
    model = make_model()
    optimizer = de.EmbeddingOptimizer(model)
    with pytest.raises(de.TableError, match=r"'items'.*the table's own has taken none"):
        train(model, step_guard.PATIENCE_IN_STEPS + 1)
    optimizer.step()
    train(model, step_guard.PATIENCE_IN_STEPS + 1)  # from now on, the user decides


def test_a_loop_with_no_optimizer_at_all_raises():
    model = make_model()
    with pytest.raises(de.TableError, match="no optimizer steps it"):
        for _ in range(step_guard.PATIENCE_IN_BACKWARDS + 1):
            model(ids(1)).sum().backward()


def test_frozen_and_discarded_tables_are_nobodys_mistake():
    make_model()(ids(1)).sum().backward()
    model = make_model()
    model[0].requires_grad_(False)
    assert error_of(train, model, 2) is None


def _unsharded():
    return error_of(make_model(), ids(1))


def test_on_several_ranks_the_first_lookup_raises(ranks):
    for message in ranks(2).run(_unsharded):
        assert "'items': it is not sharded" in message and "de.EmbeddingOptimizer" in message


def test_a_warm_up_before_a_resume_is_forgotten():
    model = make_model()
    optimizer = de.EmbeddingOptimizer(model)
    optimizer.step()
    state, optimizer = optimizer.state_dict(), de.EmbeddingOptimizer(model)
    model(ids(1)).sum().backward()
    optimizer.zero_grad()
    optimizer.load_state_dict(state)
    optimizer.step()
    assert error_of(train, model, step_guard.PATIENCE_IN_STEPS + 1) is None
