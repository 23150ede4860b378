"""Builds csrc. It needs a C++17 compiler and nanobind, but not torch."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.__file__).parent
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


class BuildInParallel(build_ext):
    """setuptools compiles the files of one extension one after another."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor() as pool:
                built = pool.map(lambda source: compile_files([source], **options), sources)
                return [path for paths in built for path in paths]

        self.compiler.compile = compile_each
        super().build_extensions()


def find(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern))


setup(
    cmdclass={"build_ext": BuildInParallel},
    ext_modules=[
        Extension(
            "megatron_dynemb.kernels._native",
            sources=[path for path in find("*.cpp") if path != "csrc/bindings/cuda.cpp"],
            depends=find("*.h"),
            include_dirs=[
                "csrc",
                str(NANOBIND / "include"),
                str(NANOBIND / "src"),
                str(NANOBIND / "ext" / "robin_map" / "include"),
            ],
            define_macros=[("NDEBUG", None)],
            extra_compile_args=FLAGS + OPENMP,
            extra_link_args=OPENMP,
            language="c++",
        )
    ],
)
