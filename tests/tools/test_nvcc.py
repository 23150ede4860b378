"""How the build finds nvcc and reads TORCH_CUDA_ARCH_LIST."""

import pytest

from tools import nvcc

CUDA_12_4 = {50, 70, 75, 80, 86, 87, 89, 90}
CUDA_13 = {75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121}


def codes(arch_list, known=CUDA_13):
    return [target.flag().partition(",code=")[2] for target in nvcc.targets(arch_list, known)]


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("", ["sm_80", "sm_90", "[sm_100,compute_100]"]),
        ("8.0;9.0+PTX", ["sm_80", "[sm_90,compute_90]"]),
        (" 12.0  8.6; ", ["sm_86", "sm_120"]),
        ("9.0a", ["sm_90a"]),
        ("Ampere;Hopper 9.0", ["sm_80", "[sm_86,compute_86]", "[sm_90,compute_90]"]),
        ("Ampere+Tegra", ["sm_87"]),
    ],
)
def test_torchs_spellings(arch_list, expected):
    assert codes(arch_list) == expected


def test_the_default_leaves_out_what_an_older_nvcc_lacks():
    assert codes("", CUDA_12_4) == ["sm_80", "[sm_90,compute_90]"]
    with pytest.raises(nvcc.BuildError, match="too old"):
        codes("", {50, 75})


@pytest.mark.parametrize(
    ("arch_list", "problem"),
    [
        ("sm_90", "'sm_90', which is no architecture"),
        ("8.0,9.0", "'8.0,9.0', which is no architecture"),
        ("7.5 9.0", "'7.5', which is older than 8.0"),
        ("Turing", "'7.5+PTX', which is older than 8.0"),
        ("10.0", "'10.0', which this nvcc does not know"),
    ],
)
def test_a_list_that_cannot_be_built_is_refused(arch_list, problem):
    with pytest.raises(nvcc.BuildError) as error:
        codes(arch_list, CUDA_12_4)
    assert problem in str(error.value) and "8.0, 8.6, 8.7, 8.9, 9.0," in str(error.value)


def test_a_gpu_that_is_newer_than_nvcc_gets_ptx():
    assert [nvcc.nearest(gpu, CUDA_12_4) for gpu in (86, 120)] == ["8.6", "9.0+PTX"]
    with pytest.raises(nvcc.BuildError, match=r"this GPU has 7\.5"):
        nvcc.nearest(75, CUDA_13)


def test_cuda_home_comes_before_the_path_and_the_part_can_be_left_out_or_required(tmp_path):
    for name in ("home/bin", "path"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "nvcc").touch(0o755)
    on_path = {"PATH": str(tmp_path / "path")}
    assert nvcc.find(on_path) == str(tmp_path / "path/nvcc")
    home = {"CUDA_HOME": str(tmp_path / "home")}
    assert nvcc.find(on_path | home) == str(tmp_path / "home/bin/nvcc")
    assert nvcc.find(on_path | {"DYNEMB_CUDA": "0"}) is None
    assert nvcc.find({"PATH": str(tmp_path)}) is None
    with pytest.raises(nvcc.BuildError, match="there is no nvcc"):
        nvcc.find({"PATH": str(tmp_path), "DYNEMB_CUDA": "1"})
    with pytest.raises(nvcc.BuildError, match="not 'off'"):
        nvcc.find({"DYNEMB_CUDA": "off"})
