"""Where the memory of shards, working sets and messages comes from."""

import re
from pathlib import Path

import torch
from torch import Tensor

from megatron_dynemb import kernels

_HUGE_PAGE_BYTES = 2 << 20


def allocate(size: int | tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Uninitialised host memory, on huge pages where it is large: rows are read at random."""
    # An inference tensor could not be written to once training resumes.
    with torch.inference_mode(False):
        memory = torch.empty(size, dtype=dtype, device="cpu")
    if memory.nbytes >= _HUGE_PAGE_BYTES:
        kernels.shard.advise_huge_pages(memory)
    return memory


def available_bytes() -> int | None:
    """How much more memory this process can touch, where Linux says."""
    try:
        meminfo = Path("/proc/meminfo").read_text()
    except OSError:
        return None
    match = re.search(r"MemAvailable:\s*(\d+) kB", meminfo)
    return None if match is None else int(match[1]) * 1024
