"""Compiles CUDA source for the host, against the stand-in headers. Every step is cached."""

import fcntl
import hashlib
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
CACHE = ROOT / "build" / "emulation"

_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"]
# nanobind knows a type by its name, and the real extension may be in the same process.
_FLAGS.append("-Dcuda=emulated")
_KERNELS = ["-O1", "-g1", "-Wno-unknown-pragmas", "-fsanitize=alignment"]
CHECKED = (*_KERNELS, "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0")
"""runtime/accesses.cpp has the hooks that these flags call, so no sanitizer is linked."""
SANITIZED = (*_KERNELS, "-fsanitize=address")


def module(flags=CHECKED, replaced=None):
    """The `_cuda` extension. `replaced` maps names of files in csrc/cuda to other files."""
    import nanobind

    home = Path(nanobind.__file__).parent
    folders = home / "include", home / "src", home / "ext/robin_map/include"
    python = ["-O0", "-DNDEBUG", *(f"-I{f}" for f in (*folders, sysconfig.get_path("include")))]
    python.append(f"-DNANOBIND_RELEASE={nanobind.__version__}")  # for the cache's key
    kernels = [(replaced or {}).get(path.name, path) for path in sorted(CSRC.glob("cuda/*.cu"))]
    bindings = [CSRC / "bindings/cuda.cpp", CSRC / "nanobind_runtime.cpp"]
    return _link([*((path, flags) for path in kernels), *((path, python) for path in bindings)])


def library(source):
    """A library of one file of kernels, for ctypes."""
    return _link([(source, CHECKED)])


def _link(units):
    # The runtime comes first, so that the linker keeps its uninstrumented copies of templates.
    units = [*((path, ["-O2"]) for path in sorted(HERE.glob("runtime/*.cpp"))), *units]
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = list(pool.map(lambda unit: _compile(*unit), units))
        return _make("_cuda", ".so", ["-shared", *objects], [])


def _compile(source, flags):
    folders = [f"-I{HERE / 'include'}", f"-I{CSRC}", f"-I{CSRC / 'cuda'}"]
    arguments = [*_FLAGS, *flags, *folders, "-x", "c++", "-c", source]
    return _make(source.stem, ".o", arguments, _with_headers(source))


def _with_headers(source):
    """The file, and the project's own headers that it reaches."""
    found = [source]
    for path in found:
        for line in path.read_text().splitlines():
            if line.startswith("#include"):
                name = line.split()[1][1:-1]
                places = (f / name for f in (path.parent, HERE / "include", CSRC, CSRC / "cuda"))
                found += [place for place in places if place.is_file() and place not in found]
    return found


def _make(name, suffix, arguments, inputs):
    digest = hashlib.sha256(repr(arguments).encode())
    for path in inputs:
        digest.update(path.read_bytes())
    output = CACHE / f"{name}-{digest.hexdigest()[:16]}{suffix}"
    if not output.exists():
        partial = output.with_suffix(".partial")
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        done = subprocess.run(
            ["g++", *arguments, "-o", partial], capture_output=True, text=True, env=environment
        )
        if done.returncode:
            raise RuntimeError(f"g++ failed on {name}:\n{done.stderr[:8000]}")
        partial.replace(output)
    return output
