"""Takes a stall out of FBGEMM's row-wise Adagrad, so that a ratio does not rest on one CPU's quirk.

The kernel that FBGEMM generates has seven scalar instructions in the old SSE encoding among its AVX
ones. Some processors, such as AMD's Zen 3, stop at each switch between the two, and that is then
most of FBGEMM's step. No setting helps. The AVX encodings are as long and give the same bits,
so this swaps them into the generated code, in this process only.
"""

import ctypes
import re
from pathlib import Path

# In order, each as (SSE, AVX).
_INSTRUCTIONS = [
    ("f30f10c8", "c5f210c8"),  # movss xmm1, xmm0
    ("f30f58c1", "c5fa58c1"),  # addss xmm0, xmm1
    ("f30f5ec1", "c5fa5ec1"),  # divss xmm0, xmm1
    ("f3430f100c10", "c4817a100c10"),  # movss xmm1, [r8 + r10]
    ("f30f58c1", "c5fa58c1"),  # addss xmm0, xmm1
    ("f3430f110410", "c4817a110410"),  # movss [r8 + r10], xmm0
    ("f30f51c0", "c5fa51c0"),  # sqrtss xmm0, xmm0
]


def set_stall(*, present: bool) -> int:
    """Re-encodes the kernels that FBGEMM has generated so far, and returns how many changed."""
    return sum(reencode(code, to_avx=not present) for code in _generated_code())


def reencode(code: memoryview, *, to_avx: bool) -> int:
    """Changes each whole run of the instructions in place, and returns the number of runs."""
    pairs = [[*map(bytes.fromhex, pair if to_avx else pair[::-1])] for pair in _INSTRUCTIONS]
    pattern = b".{0,32}?".join(b"(" + re.escape(old) + b")" for old, _ in pairs)
    runs = list(re.finditer(pattern, code, re.DOTALL))
    for run in runs:
        for group, (_, new) in enumerate(pairs, 1):
            code[run.start(group) : run.end(group)] = new
    return len(runs)


def _generated_code() -> list[memoryview]:
    """The memory that is both writable and executable, and belongs to no file."""
    maps = Path("/proc/self/maps").read_text()
    spans = re.findall(r"^(\w+)-(\w+) rwxp \w+ \S+ 0 *$", maps, re.MULTILINE)
    bounds = [(int(begin, 16), int(end, 16)) for begin, end in spans]
    arrays = ((ctypes.c_ubyte * (end - begin)).from_address(begin) for begin, end in bounds)
    return [memoryview(array).cast("B") for array in arrays]
