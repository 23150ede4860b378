"""Only listed attributes that exist can be patched, and a refusal changes nothing."""

import pytest
import torch

from megatron_dynemb import TableError, patches


@pytest.mark.parametrize(
    "name",
    ["torch.rand", "megatron.core.jit.noop_decorator", "sys.meta_path"],
    ids=["not listed", "matches a pattern but not its test", "a registry"],
)
def test_another_name_is_refused(name):
    stock = torch.zeros
    with pytest.raises(TableError, match=f"{name} may not be patched"):
        patches.replace({"torch.zeros": None, name: None})
    assert torch.zeros is stock


@pytest.mark.parametrize("function", [patches.get, patches.find])
def test_another_name_is_not_handed_out(function):
    with pytest.raises(TableError, match="does not list it"):
        function("torch.rand")


def test_a_missing_target_is_named(monkeypatch):
    stock = torch.zeros
    monkeypatch.delattr(torch.cuda, "set_device")
    with pytest.raises(TableError, match=r"torch\.cuda\.set_device.*Install a version"):
        patches.replace({"torch.zeros": None, "torch.cuda.set_device": None})
    assert torch.zeros is stock and not hasattr(torch.cuda, "set_device")


def test_temporary_patches_end_with_an_error_too():
    stock = torch.zeros
    with pytest.raises(KeyError), patches.temporarily({"torch.zeros": torch.ones}):
        assert torch.zeros(()) == 1
        raise KeyError
    assert torch.zeros is stock
