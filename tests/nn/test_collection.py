from collections import UserDict

import pytest
import torch

import megatron_dynemb as de
from tests.probes import ids


def make():
    wide, narrow = de.Table("wide", 8), de.Table("narrow", 3)
    modules = {"items": de.Embedding(wide), "a.b": de.EmbeddingBag(narrow, mode="sum")}
    return de.EmbeddingCollection(modules), wide, narrow


def test_each_feature_gets_what_its_module_would_give():
    collection, wide, narrow = make()
    jagged = de.Jagged(ids(1, 2, 3), ids(0, 1, 3), torch.tensor([1.0, 2.0, 3.0]))
    outputs = collection({"a.b": jagged, "items": jagged})
    assert list(outputs) == ["items", "a.b"]
    assert torch.equal(outputs["items"].values, wide.read(jagged.values))
    assert outputs["items"].offsets is jagged.offsets
    rows = narrow.read(jagged.values)
    torch.testing.assert_close(outputs["a.b"], torch.stack([rows[0], 2 * rows[1] + 3 * rows[2]]))
    assert list(collection({"items": ids(4)})) == ["items"]


def test_any_mapping_will_do():
    class Listed(UserDict):
        def keys(self):
            return list(self)

    assert list(make()[0](Listed(items=ids(4)))) == ["items"]


def test_an_unused_output_touches_no_row():
    collection, wide, narrow = make()
    optimizer = de.EmbeddingOptimizer(collection)
    collection({"items": ids(1), "a.b": ids(1)[None]})["items"].sum().backward()
    optimizer.step()
    assert (wide.num_rows(), narrow.num_rows()) == (1, 0)


@pytest.mark.parametrize("shapes", [[(2,), (0,), (3,), (1,), (2,)], [(2, 3)] * 4, [()] * 4])
def test_many_outputs_of_one_kind_are_no_views_and_change_apart(shapes):
    table = de.Table("t", 3, optimizer=de.SGD(lr=1.0))
    collection = de.EmbeddingCollection({str(i): de.Embedding(table) for i in range(len(shapes))})
    optimizer = de.EmbeddingOptimizer(collection)
    inputs = {str(i): torch.full(shape, i) for i, shape in enumerate(shapes)}
    first = {name: table.read(keys) for name, keys in inputs.items()}
    outputs = collection(inputs)
    assert all(output._base is None for output in outputs.values())
    loss = outputs["0"].square().sum()  # which needs that output unchanged
    outputs["2"].mul_(2)
    torch.testing.assert_close(outputs, first | {"2": 2 * first["2"]}, rtol=0, atol=0)
    (loss + outputs["2"].sum()).backward()
    optimizer.step()
    torch.testing.assert_close(table.read(inputs["2"]), first["2"] - 2 * inputs["2"].numel())


class KeyedJagged:
    """The part of TorchRec's `KeyedJaggedTensor` and `JaggedTensor` that a collection uses."""

    def __init__(self, values=None, offsets=None, **parts):
        self.values, self.offsets = lambda: values, lambda: offsets
        self.to_dict, self.weights_or_none = lambda: parts, lambda: None


def test_a_keyed_jagged_tensor_may_hold_other_features_but_not_lack_ours():
    collection, _, narrow = make()
    part = KeyedJagged(ids(5, 6), ids(0, 0, 2).int())
    outputs = collection(KeyedJagged(**{"items": part, "a.b": part, "other": part}))
    assert torch.equal(outputs["a.b"], torch.stack([torch.zeros(3), narrow.read(ids(5, 6)).sum(0)]))
    with pytest.raises(de.TableError, match=r"needs the feature 'a\.b'"):
        collection(KeyedJagged(items=part))


def test_tables_with_equal_names_are_one_table():
    first, second = (de.Table("t", 1, init=de.Constant(), optimizer=de.SGD()) for _ in range(2))
    model = torch.nn.ModuleList([de.Embedding(first), de.Embedding(second)])
    optimizer = de.EmbeddingOptimizer(model, lr=1)
    (model[0](ids(1)) + model[1](ids(1))).sum().backward()
    optimizer.step()
    assert len(optimizer.param_groups) == 1
    assert first.read(ids(1)).item() == second.read(ids(1)).item() == -2


def test_equal_names_with_other_options_or_other_rows_are_refused():
    def collect(*tables):
        return de.EmbeddingCollection({str(i): de.Embedding(t) for i, t in enumerate(tables)})

    with pytest.raises(de.TableError, match="'t': it is defined twice, with dim=2 and dim=3"):
        collect(de.Table("t", 2), de.Table("t", 3))
    tables = de.Table("t", 1), de.Table("t", 1)
    for table in tables:
        table.write(ids(1), torch.ones(1, 1))
    with pytest.raises(de.TableError, match="'t': two tables of this name are in use apart"):
        collect(*tables)


def test_freezing_one_namesake_freezes_the_table():
    first, second = de.Table("t", 1), de.Table("t", 1).requires_grad_(False)
    collection = de.EmbeddingCollection({"a": de.Embedding(first), "b": de.Embedding(second)})
    assert "a" in collection and list(collection) == ["a", "b"]
    assert not collection({"a": ids(1)})["a"].requires_grad
    collection["b"].requires_grad_(True)
    assert collection({"a": ids(1)})["a"].requires_grad
