"""Finds nvcc, and says how setup.py must call it. It imports the standard library alone."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection, Mapping
from typing import NamedTuple

DEFAULT_ARCHITECTURES = 80, 90, 100
OLDEST = 80
FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--extended-lambda",
    "--expt-relaxed-constexpr",
    "--fmad=false",  # the CPU's bits
    "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off",
]
# With the runtime inside it, the extension imports with no driver and beside any torch.
LIBRARIES = ["cudart_static", "dl", "rt", "pthread"]

# As torch.utils.cpp_extension reads them.
_NAMES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


class BuildError(Exception):
    """The environment asks for a build that cannot be made."""


class Target(NamedTuple):
    """Machine code for one architecture, such as 90 or 90a, and perhaps its PTX too."""

    number: int
    suffix: str = ""
    ptx: bool = False

    def flag(self) -> str:
        name = f"{self.number}{self.suffix}"
        code = f"[sm_{name},compute_{name}]" if self.ptx else f"sm_{name}"
        return f"-gencode=arch=compute_{name},code={code}"


def find(environment: Mapping[str, str] = os.environ) -> str | None:
    """The nvcc to build with, or None to leave the CUDA part out."""
    wanted = environment.get("DYNEMB_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise BuildError(f"DYNEMB_CUDA is 0 (leave CUDA out) or 1 (require it), not {wanted!r}")
    if wanted == "0":
        return None
    homes = [environment[name] for name in ("CUDA_HOME", "CUDA_PATH") if environment.get(name)]
    folders = [*(os.path.join(home, "bin") for home in homes), environment.get("PATH", "")]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None and wanted:
        raise BuildError("there is no nvcc: put the CUDA toolkit's on PATH, or set CUDA_HOME")
    return nvcc


def architectures_of(nvcc: str) -> set[int]:
    return {int(number) for number in re.findall(r"compute_(\d+)", _ask(nvcc, "--list-gpu-arch"))}


def targets(arch_list: str, known: Collection[int]) -> list[Target]:
    """What a `TORCH_CUDA_ARCH_LIST` asks of an nvcc that has the `known` architectures."""
    words = arch_list.replace(";", " ").split()
    if not words:
        numbers = [number for number in DEFAULT_ARCHITECTURES if number in known]
        if not numbers:
            raise BuildError("this nvcc is too old; install CUDA 12 or later, or set DYNEMB_CUDA=0")
        return [Target(number, ptx=number == numbers[-1]) for number in numbers]
    asked = {_target(each, known) for word in words for each in _NAMES.get(word, word).split()}
    return sorted(target for target in asked if target.ptx or (*target[:2], True) not in asked)


def _target(word: str, known: Collection[int]) -> Target:
    match = re.fullmatch(r"([0-9]+)\.([0-9])([af]?)(\+PTX)?", word)
    if match is None:
        problem = "is no architecture"
    elif (number := int(match[1] + match[2])) < OLDEST:
        problem = "is older than 8.0, which the kernels need"
    elif number not in known:
        problem = "this nvcc does not know"
    else:
        return Target(number, match[3], bool(match[4]))
    choices = ", ".join(f"{n // 10}.{n % 10}" for n in sorted(known) if n >= OLDEST)
    raise BuildError(
        f"TORCH_CUDA_ARCH_LIST has {word!r}, which {problem}. Unset it, or list some of {choices}, "
        "as in '8.0;9.0+PTX'"
    )


def nearest(gpu: int, known: Collection[int]) -> str:
    """The word of an architecture list for a GPU. One that nvcc does not know runs older PTX."""
    usable = [number for number in known if OLDEST <= number <= gpu]
    if not usable:
        raise BuildError(f"the kernels need compute capability 8.0, and this GPU has {gpu / 10}")
    return f"{max(usable) / 10}{'' if gpu in known else '+PTX'}"


def architecture_flags(nvcc: str) -> list[str]:
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if arch_list.strip() == "native":
        return ["-arch=native"]
    return [target.flag() for target in targets(arch_list, architectures_of(nvcc))]


def folders(nvcc: str) -> tuple[list[str], list[str]]:
    """Of its headers and libraries. Its own path does not say: it may be a link or a script."""
    plan = _ask(nvcc, "--dryrun", "-c", "empty.cu")
    lines = re.findall(r"^#\$ (?:INCLUDES|LIBRARIES)=(.*)", plan, re.MULTILINE)
    words = shlex.split(" ".join(lines))
    headers, libraries = ([w[2:] for w in words if w.startswith(flag)] for flag in ("-I", "-L"))
    return headers, libraries


def _ask(nvcc: str, *arguments: str) -> str:
    done = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
    if done.returncode:
        advice = "set DYNEMB_CUDA=0 to build without it"
        raise BuildError(f"{nvcc} {arguments[0]} failed ({done.stderr.strip()}); {advice}")
    return done.stdout + done.stderr
