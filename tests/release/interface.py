"""What a program can be written against: names, parameters, flags and presets, as plain data.

    python -m tests.release.interface

writes `interface.json`. That is for a release, and for no other change.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
from pathlib import Path
from typing import Never
from unittest import mock

import megatron_dynemb as de
from megatron_dynemb import cli, layers, mcore, recipes, torchrec
from megatron_dynemb.cli.train import PRESETS
from megatron_dynemb.recipes.run.folder import RunFolder

PINNED = Path(__file__).with_suffix(".json")
MODULES = {
    "megatron_dynemb": de.__all__,
    "megatron_dynemb.mcore": mcore.__all__,
    "megatron_dynemb.layers": layers.__all__,
    "megatron_dynemb.recipes": recipes.__all__,
    "megatron_dynemb.torchrec": torchrec.__all__,
    # The imports that the manual shows, and the classes of what they return.
    "megatron_dynemb.cli": ["main"],
    "megatron_dynemb.recipes.logs": ["Catalog", "Columns", "Log", "LogError", "read_log"],
    "megatron_dynemb.recipes.baskets": ["Baskets", "Split"],
}
_TORCHS = {"extra_repr"}


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("megatron_dynemb")


def parameters(function):
    """Each as "kind name" or "kind name=default", in order."""
    return [
        f"{p.kind.name.lower()} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and p.annotation is not Never  # which only catches a mistake
    ]


def _of_class(path, cls):
    ours = [base for base in cls.__mro__ if _is_ours(base)]
    found = {path: None}
    found |= {f"{path} is a {b.__name__}": None for b in cls.__mro__[1:-1] if b not in ours}
    # Megatron's own arguments vary with its version.
    if any("__init__" in vars(base) or "_fields" in vars(base) for base in ours):
        found[path] = parameters(cls)
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(n for n in names - _TORCHS if not n.startswith("_")):
        member = getattr(cls, name, None)
        found[f"{path}.{name}"] = parameters(member) if inspect.isroutine(member) else None
    return found


def names():
    """Each public name with its parameters, or with None if it is not called."""
    found = {}
    for module, public in MODULES.items():
        for name in public:
            path, value = f"{module}.{name}", getattr(importlib.import_module(module), name)
            found |= _of_class(path, value) if inspect.isclass(value) else {path: parameters(value)}
    return found


def _parser():
    parse = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True)
    with parse as called, contextlib.suppress(SystemExit):
        called.side_effect = SystemExit
        cli.main([])
    return called.call_args.args[0]


def flags():
    """Each flag and positional argument of each command."""
    (commands,) = _parser()._subparsers._group_actions
    found = {}
    for command, parser in commands.choices.items():
        positionals = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            for flag in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
                listed = (action.metavar or "").split("|")
                found[f"dynemb {command} {flag}"] = {
                    "takes a value": action.nargs != 0,
                    "required": action.required,
                    "default": None if action.default is argparse.SUPPRESS else action.default,
                    "choices": list(action.choices or (listed if len(listed) > 1 else ())),
                }
    return found


def presets():
    """Their settings, and the folder in which a command without --out finds its run."""
    return {
        f"{model} {name}": {
            **dataclasses.asdict(preset.recipe),
            **dataclasses.asdict(preset.training),
            "folder": str(RunFolder.named_after(preset)),
        }
        for model, of_model in PRESETS.items()
        for name, preset in of_model.items()
    }


if __name__ == "__main__":
    sections = [
        f' "{part.__name__}": {{\n'
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in part().items())
        + "\n }"
        for part in (names, flags, presets)
    ]
    PINNED.write_text("{\n" + ",\n".join(sections) + "\n}\n")
