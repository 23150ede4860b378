"""Finds out what a call changes in torch, Megatron and the import system, in a fresh process."""

import contextlib
import logging
import os
import pkgutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks

ROOT = Path(__file__).parents[1]
ABSENT = object()
# Python's record of the warnings shown, and torch's counter of hook handles.
BOOKKEEPING = ("__warningregistry__", "next_id")


def run_in_new_process(function, env=os.environ):
    """Calls a test module's function, which takes no arguments, and fails if it raises."""
    code = f"from {function.__module__} import {function.__name__} as function; function()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, check=True, timeout=200)


def _attributes():
    """`{owner's dotted name: its attributes}`, for loaded modules and the classes they define."""
    found = {}
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] in ("torch", "megatron") and module is not None:
            found[path] = dict(vars(module))
            for name, value in found[path].items():
                if issubclass(type(value), type) and value.__module__ == path:
                    found[f"{path}.{name}"] = dict(vars(value))
    return found


def _registries():
    """The entries of each registry, under the name by which the list of patches knows it."""
    loggers = logging.root.manager.loggerDict.values()
    return {
        "torch.optim.optimizer.register_optimizer_step_pre_hook": [*_global_optimizer_pre_hooks],
        "torch.jit._builtins._register_builtin": [*torch.jit._builtins._get_builtin_table()],
        "logging.Logger.addFilter": [f for log in loggers for f in getattr(log, "filters", ())],
        "sys.meta_path": [*sys.meta_path],
        "sys.modules": [name for name, module in sys.modules.items() if module is None],
    }


@contextlib.contextmanager
def changes():
    """Yields a dict, and then fills it with each name that the block changed and its old value."""
    found, registries, before = {}, _registries(), _attributes()
    yield found
    after = _attributes()
    for owner, old in before.items():
        new = after.get(owner, {})
        for name in old.keys() | new.keys():
            was, now = old.get(name, ABSENT), new.get(name, ABSENT)
            imported = was is ABSENT and isinstance(now, ModuleType)
            if was is not now and not imported and name not in BOOKKEEPING:
                found[f"{owner}.{name}"] = was
    found |= {name: old for name, old in registries.items() if old != _registries()[name]}


def _canonical(name):
    """`torch.nn.Module.zero_grad` is found in the module that defines the class."""
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    if isinstance(owner, type) and owner is not logging.Logger:
        return f"{owner.__module__}.{owner.__name__}.{attribute}"
    return name


def assert_as_listed(changed, group):
    """Only what the group lists has changed, and so has each name that all versions have."""
    exact = {_canonical(name) for patch in group for name in patch.names if "*" not in name}
    patterns = [(name, patch) for patch in group for name in patch.names if "*" in name]
    unlisted = [
        name
        for name, old in changed.items()
        if name not in exact
        and not any(fnmatchcase(name, listed) and patch.only_if(old) for listed, patch in patterns)
    ]
    assert not unlisted, f"changed, but not listed: {unlisted}"
    optional = {name for patch in group if patch.version_dependent for name in patch.names}
    unchanged = exact - optional - changed.keys()
    assert not unchanged, f"listed, but not changed: {unchanged}"
