"""Print versions, the kernel path in use, and what is missing with how to get it."""

import argparse
import ctypes
import platform
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from megatron_dynemb.cli import fat_binaries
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
    on_gpus = not any(check.name in ("CUDA kernels", "GPUs") for check in failed)
    where = "the CPU and on GPUs" if on_gpus else "the CPU"
    print("\nFix what is needed before training." if needed else f"\nTables can train on {where}.")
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
            name="CUDA kernels",
            probe=_cuda_kernels,
            advice="for tables on a GPU; with nvcc on the PATH or under CUDA_HOME, run `pip "
            "install .` in a checkout again. TORCH_CUDA_ARCH_LIST, if set, must cover the GPU",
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
        _Check(name="CUDA", probe=_cuda, advice="for GPUs; install a CUDA build of torch"),
        _Check(name="driver", probe=_driver, advice="for GPUs; install NVIDIA's driver"),
        _Check(
            name="GPUs",
            probe=_gpus,
            advice="torch needs CUDA, and a driver for that version of it or a later one",
        ),
        _Check(
            name="NCCL",
            probe=_nccl,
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
    return torch.version.cuda


def _cuda_kernels() -> str:
    import torch

    if find_spec(name := "megatron_dynemb.kernels._cuda") is None:
        raise _Absent("not built")
    library = Path(import_module(name).__file__ or "")
    built = f"built for {', '.join(fat_binaries.architectures(library)[0])}"
    if not torch.cuda.is_available():
        return built
    # Only a launch shows that the code fits this GPU and its driver.
    import_module("megatron_dynemb.nn").Table("doctor", 4).cuda().read(torch.arange(4)).tolist()
    return f"{built}; they run"


def _driver() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise _Absent("not installed") from None
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return f"for CUDA up to {version.value // 1000}.{version.value % 1000 // 10}"


def _gpus() -> str:
    import torch

    if not torch.cuda.is_available():
        raise _Absent("none that torch can use")
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    kinds = Counter(f"{g.name} (sm_{g.major}{g.minor}, {g.total_memory >> 30} GiB)" for g in gpus)
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())


def _nccl() -> str:
    _backend("nccl")
    return ".".join(map(str, import_module("torch.cuda.nccl").version()))


def _backend(name: str) -> str:
    import torch.distributed as dist

    if not (dist.is_available() and getattr(dist, f"is_{name}_available")()):
        raise _Absent("not available")
    return "available"


def _recipes() -> str:
    if missing := missing_for_recipes():
        raise _Absent(f"{' and '.join(missing)} not installed")
    return "installed"
