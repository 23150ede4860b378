"""Tables change only what the list of patches says, and a model without tables cannot tell."""

import copy
import gc
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import megatron_dynemb as de
from megatron_dynemb import patches
from tests.probes import ids, zero_table
from tests.process_state import assert_as_listed, changes, run_in_new_process

pytestmark = pytest.mark.cpu_only


class Dense(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.modules = ["a list that hides nn.Module.modules"]


def behaviour_of_a_dense_model():
    torch.manual_seed(0)
    model, x, seen = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)), torch.randn(4, 3), []

    def reset_and_run(x):
        model.zero_grad()
        return model(x)

    for name in ("zero_grad", "requires_grad_"):
        method = getattr(nn.Module, name)
        seen += [inspect.signature(method), method.__doc__, pickle.dumps(method)]
        seen.append(pickle.loads(pickle.dumps(getattr(model, name))).__name__)
    for variant in (Dense(), copy.deepcopy(model), torch.jit.script(copy.deepcopy(model))):
        variant(x).sum().backward()
        torch.optim.SGD(variant.parameters(), lr=0.1).step()
        seen.append(variant(x).tolist())
        variant.zero_grad(set_to_none=False)
        seen.append([parameter.grad.tolist() for parameter in variant.parameters()])
        seen.append(variant.zero_grad())
        if not isinstance(variant, torch.jit.ScriptModule):  # torch refuses it there
            seen.append(variant.requires_grad_(False) is variant)
        seen.append([(p.grad, p.requires_grad) for p in variant.parameters()])
    torch.compiler.reset()
    seen.append(torch.compile(reset_and_run, backend="aot_eager", fullgraph=True)(x).tolist())
    return seen


def compare_before_and_after_the_first_table():
    stock = behaviour_of_a_dense_model()
    with changes() as changed:
        make_table = de.Table
    assert not changed, changed.keys()
    with changes() as changed:
        make_table("first", 2)
    assert_as_listed(changed, patches.FIRST_TABLE)
    with changes() as changed:
        make_table("second", 2)
    assert not changed, changed.keys()
    assert behaviour_of_a_dense_model() == stock


def test_the_first_table_changes_nothing_for_other_modules():
    run_in_new_process(compare_before_and_after_the_first_table)


def follow_the_optimizer_hook():
    _, embedding, optimizer = zero_table()
    dense = torch.optim.SGD(nn.Linear(1, 1).parameters())
    dense.step()  # torch's profiler sets itself up in the first step
    with changes() as whole_step:
        with changes() as backward:
            embedding(ids(1)).sum().backward()
        optimizer.step()
        embedding(ids(1)).sum().backward()
    assert_as_listed(backward, patches.UNAPPLIED_GRADIENT)
    assert not whole_step, whole_step.keys()

    with changes() as discarded_table:
        de.Embedding(de.Table("discarded", 2))(ids(1)).sum().backward()
        gc.collect()
        dense.step()
    assert not discarded_table, discarded_table.keys()

    with changes() as refused_step:
        forgotten = de.Embedding(de.Table("forgotten", 2))
        forgotten(ids(1)).sum().backward()
        with pytest.raises(de.TableError, match="no optimizer steps it"):
            dense.step()
    assert not refused_step, refused_step.keys()


def test_optimizers_are_hooked_only_while_a_first_gradient_waits():
    run_in_new_process(follow_the_optimizer_hook)


def test_another_global_hook_may_read_the_waiting_gradient():
    table, embedding, optimizer = zero_table()
    read = []
    with (
        register_optimizer_step_pre_hook(lambda *_: read.append(table.grad()[0].tolist())),
        register_optimizer_step_pre_hook(lambda *_: None),
    ):
        embedding(ids(7)).sum().backward()
        de.finalize_embedding_grads(embedding)
        optimizer.step()
    assert read == [[7]]


def test_both_methods_reach_a_table_below_a_model_that_hides_modules():
    table, embedding, optimizer = zero_table()
    model = Dense()
    model.inner = nn.Sequential(embedding)
    embedding(ids(1)).sum().backward()
    model.zero_grad()
    optimizer.step()
    assert table.num_rows() == 0
    model.requires_grad_(False)
    assert not table.requires_grad
