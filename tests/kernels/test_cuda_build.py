"""The library that nvcc built. Nothing here needs a GPU or a driver."""

import ctypes.util
import importlib
import os
import re
from pathlib import Path

import pytest

from megatron_dynemb.cli import fat_binaries, main
from megatron_dynemb.kernels.library import native
from tools import nvcc

NVCC = nvcc.find()
SOURCES = sorted((Path(__file__).parents[2] / "csrc" / "cuda").glob("*.cu"))
HOST_ONLY = {"advise_huge_pages", "finish_dedup", "gradient_record_bytes", "scratch_size"}

pytestmark = pytest.mark.skipif(NVCC is None, reason="the build leaves the CUDA part out")


@pytest.fixture
def cuda():
    """With nvcc it must be there: run `make setup`."""
    return importlib.import_module("megatron_dynemb.kernels._cuda")


def architectures_of(cuda):
    """Of each file of kernels."""
    return [set(each) for each in fat_binaries.architectures(Path(cuda.__file__))]


def test_every_file_is_there_for_the_same_architectures(cuda):
    first, *_ = files = architectures_of(cuda)
    assert first and files == [first] * len(SOURCES)


def test_they_are_those_that_the_environment_asked_for(cuda, request):
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if arch_list == "native" or not request.config.getoption("just_built"):
        pytest.skip("only `--just-built` says what was asked for, and `native` leaves it to nvcc")
    targets = nvcc.targets(arch_list, nvcc.architectures_of(NVCC))
    machine_code = {f"sm_{target.number}" for target in targets}
    ptx = {f"compute_{target.number}" for target in targets if target.ptx}
    assert architectures_of(cuda)[0] == machine_code | ptx


def signatures(module):
    """Without the last parameter, which says where to run."""
    functions = {name: f for name, f in vars(module).items() if type(f).__name__ == "nb_func"}
    return {name: re.sub(r"arg\d*: [\w.]+, /\)", ")", f.__doc__) for name, f in functions.items()}


def test_it_has_the_cpus_kernels_and_takes_the_same_types(cuda):
    on_cpu = {
        name: signature
        for name, signature in signatures(native).items()
        if name not in HOST_ONLY and "instruction_set" not in name
    }
    assert "_native.Shard" in on_cpu["find"]
    assert signatures(cuda) == on_cpu


def test_it_needs_no_library_of_cuda(cuda):
    assert not re.search(rb"libcudart\.so[.\d]*\0", Path(cuda.__file__).read_bytes())


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")
def test_without_a_driver_it_raises(cuda):
    with pytest.raises(RuntimeError, match=r"CUDA failed in .*driver"):
        cuda.Context(0, 0, int, max)


def test_the_doctor_names_the_architectures(cuda, capsys):
    main(["doctor"])
    (named,) = re.findall(r"^CUDA kernels +built for ([\w, ]+)", capsys.readouterr().out, re.M)
    assert set(named.split(", ")) == architectures_of(cuda)[0]
