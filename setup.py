"""Builds csrc. It needs a C++17 compiler and nanobind, but not torch. With nvcc it adds CUDA.

DYNEMB_CUDA=0 leaves the CUDA part out, and 1 requires it. TORCH_CUDA_ARCH_LIST picks its
architectures, and MAX_JOBS is the most compilers that run at once.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

sys.path.insert(0, str(Path(__file__).parent))
from tools import nvcc

NANOBIND = Path(nanobind.__file__).parent
PACKAGE = "megatron_dynemb.kernels"
CUDA_BINDINGS, RUNTIME = "csrc/bindings/cuda.cpp", "csrc/nanobind_runtime.cpp"
# torch loads its OpenMP runtime first and the kernels then share its threads.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",  # nanobind needs it
    "-ffp-contract=off",  # the same bits on every instruction set
    "-fno-math-errno",  # with the next, lets square roots and selects vectorise
    "-fno-trapping-math",
    "-fopenmp-simd",
]


class Build(build_ext):
    """Adds nvcc, and compiles the files of an extension side by side, as setuptools does not."""

    user_options: ClassVar = [*build_ext.user_options, ("only=", None, "_native or _cuda")]
    only = None

    def run(self) -> None:
        if self.only not in (None, "_native", "_cuda"):
            raise OptionError(f"--only takes _native or _cuda, not {self.only!r}")
        if self.only is not None:
            self.extensions = [e for e in self.extensions if e.name == f"{PACKAGE}.{self.only}"]
        try:
            self._nvcc = [NVCC, *nvcc.FLAGS, *nvcc.architecture_flags(NVCC)] if NVCC else []
        except nvcc.BuildError as error:
            raise OptionError(str(error)) from None
        super().run()

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile
        jobs = int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            def compile_one(source: str) -> str:
                if source.endswith(".cu"):
                    return self._compile_cuda(source)
                return compile_files([source], **options)[0]

            with ThreadPoolExecutor(jobs) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_each
        super().build_extensions()

    def _compile_cuda(self, source: str) -> str:
        output = Path(self.build_temp, f"{source}.o")
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [*self._nvcc, "-Icsrc", "-c", source, "-o", str(output)]
        self.announce(" ".join(command), level=20)
        if subprocess.run(command).returncode:
            advice = "To build for the CPU alone, set DYNEMB_CUDA=0"
            raise CompileError(f"nvcc failed on {source}. {advice}")
        return str(output)


def find(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").rglob(pattern))


def extension(name: str, sources: list[str], headers: list[str], **options: Any) -> Extension:
    """Both extensions take the same flags, since they share nanobind's types."""
    of_nanobind = [str(NANOBIND / folder) for folder in ("include", "src", "ext/robin_map/include")]
    return Extension(
        f"{PACKAGE}.{name}",
        sources=sources,
        depends=find("*.h", "*.cuh"),
        include_dirs=["csrc", *of_nanobind, *headers],
        define_macros=[("NDEBUG", None)],
        extra_compile_args=FLAGS + OPENMP,
        language="c++",
        **options,
    )


cpu_sources = [path for path in find("*.cpp") if path != CUDA_BINDINGS]
extensions = [extension("_native", cpu_sources, [], extra_link_args=OPENMP)]
try:
    if NVCC := nvcc.find():
        headers, libraries = nvcc.folders(NVCC)
        linking = {"library_dirs": libraries, "libraries": nvcc.LIBRARIES}
        sources = [*find("*.cu"), CUDA_BINDINGS, RUNTIME]
        extensions.append(extension("_cuda", sources, headers, **linking))
except nvcc.BuildError as error:
    sys.exit(f"error: {error}")

setup(cmdclass={"build_ext": Build}, ext_modules=extensions)
