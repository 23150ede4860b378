"""Print versions, the kernel path in use, and what is missing with how to get it."""

import argparse
import platform
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec

from megatron_dynemb.cli.extras import RECIPES_ADVICE, missing_for_recipes


@dataclass(frozen=True, kw_only=True)
class _Check:
    """`probe` describes what it found, or raises. Only a `required` failure fails the command."""

    name: str
    probe: Callable[[], str]
    advice: str
    required: bool = False


class _Absent(Exception):
    """Something is not there, which differs from being there and broken."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if something that training needs is missing or broken."


def run(arguments: argparse.Namespace) -> int:
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("megatron-dynemb", _version("megatron-dynemb") or "not installed by pip")
    failed = []
    for check in _checks():
        try:
            with warnings.catch_warnings(action="ignore"):
                found = check.probe()
        except _Absent as absent:
            found = str(absent)
            failed.append(check)
        except Exception as error:  # Importing a broken library can raise anything.
            found = f"broken ({type(error).__name__}: {' '.join(str(error).split())})"
            failed.append(check)
        _show(check.name, found)

    needed = [check for check in failed if check.required]
    optional = [check for check in failed if not check.required]
    for heading, checks in (("Needed", needed), ("Optional", optional)):
        if checks:
            print(f"\n{heading}:")
        for check in checks:
            print(f"  {check.name}: {check.advice}")
    print("\nFix what is needed before training." if needed else "\nTables can train on the CPU.")
    return 1 if needed else 0


def _checks() -> list[_Check]:
    return [
        _Check(
            name="torch",
            probe=lambda: _imported("torch", "torch"),
            advice="run `pip install torch`",
            required=True,
        ),
        _Check(
            name="kernels",
            probe=_kernels,
            advice="with a C++ compiler, run `pip install .` in a checkout of megatron-dynemb",
            required=True,
        ),
        _Check(
            name="megatron-core",
            probe=lambda: _imported("megatron.core", "megatron-core"),
            advice="run `pip install megatron-core`; version 0.21 imports only with triton",
            required=True,
        ),
        _Check(
            name="triton",
            probe=lambda: _imported("triton", "triton"),
            advice="megatron-core 0.21 imports only with it; run `pip install triton`",
        ),
        _Check(
            name="Transformer Engine",
            probe=lambda: _imported("transformer_engine.pytorch", "transformer-engine"),
            advice='for Megatron on a GPU; run `pip install "transformer-engine[pytorch]"`',
        ),
        _Check(
            name="Apex",
            probe=_apex,
            advice="for Megatron on a GPU; build it from https://github.com/NVIDIA/apex "
            "(the PyPI package of that name is unrelated)",
        ),
        _Check(
            name="CUDA",
            probe=_cuda,
            advice="for Megatron on a GPU; needs an NVIDIA driver and a CUDA build of torch",
        ),
        _Check(
            name="NCCL",
            probe=lambda: _backend("nccl"),
            advice="for ranks on GPUs; comes with the CUDA builds of torch for Linux",
        ),
        _Check(
            name="gloo",
            probe=lambda: _backend("gloo"),
            advice="ranks on CPUs talk through it; install an official build of torch",
            required=True,
        ),
        _Check(
            name="recipes extra", probe=_recipes, advice=f"for `dynemb train`; {RECIPES_ADVICE}"
        ),
    ]


def _show(name: str, found: str) -> None:
    # Flushed, so that if a native library crashes the process, the lines before it are there.
    print(f"{name:<20}{found}", flush=True)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _imported(module: str, distribution: str) -> str:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        # If the missing module is another one, this library is here and lacks a dependency.
        if f"{module}.".startswith(f"{error.name}."):
            raise _Absent("not installed") from error
        raise
    return _version(distribution) or "installed, version unknown"


def _kernels() -> str:
    kernels = import_module("megatron_dynemb.kernels")
    return f"{kernels.instruction_set()} (this CPU runs {', '.join(kernels.instruction_sets())})"


def _apex() -> str:
    spec = find_spec("apex")
    if spec is not None and not _has_submodule(spec.submodule_search_locations, "optimizers"):
        raise _Absent("not installed (the `apex` here is unrelated: run `pip uninstall apex`)")
    return _imported("apex.optimizers", "apex")


def _has_submodule(folders: list[str] | None, name: str) -> bool:
    return PathFinder.find_spec(name, folders or []) is not None


def _cuda() -> str:
    import torch

    if torch.version.cuda is None:
        raise _Absent("not available (this build of torch has none)")
    if not torch.cuda.is_available():
        raise _Absent(f"not available (torch has CUDA {torch.version.cuda} but finds no GPU)")
    return f"{torch.version.cuda}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"


def _backend(name: str) -> str:
    import torch.distributed as dist

    if not (dist.is_available() and getattr(dist, f"is_{name}_available")()):
        raise _Absent("not available")
    return "available"


def _recipes() -> str:
    if missing := missing_for_recipes():
        raise _Absent(f"{' and '.join(missing)} not installed")
    return "installed"
