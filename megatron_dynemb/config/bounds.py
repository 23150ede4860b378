"""Which keys a table lets in, which it lets go, and how it keeps their rows.

Time is the table's optimizer steps. Once a lookup supplies `scores=`, it is the highest score
supplied so far. It is never the wall clock, so a run can be repeated.
"""

from dataclasses import KW_ONLY, dataclass

import torch

from megatron_dynemb.config.checks import check_choice, check_integer


@dataclass(frozen=True)
class LRU:
    """A key's score is the time of its last use."""


@dataclass(frozen=True)
class LFU:
    """A key's score is the number of its uses."""


@dataclass(frozen=True)
class TTL:
    """As `LRU`, and a key also goes once its last use is `age` or more in the past."""

    age: int

    def _check(self) -> None:
        check_integer("TTL.age", self.age, 1)


@dataclass(frozen=True)
class CustomScore:
    """A key's score is the highest that a lookup has supplied for it, as `scores=`."""


Eviction = LRU | LFU | TTL | CustomScore


@dataclass(frozen=True)
class MinFrequency:
    """A key is stored once it has been used `count` times.

    At most `counters` keys are being counted. Past that, those unused for longest start again.
    """

    count: int
    _: KW_ONLY
    counters: int = 1_000_000

    def _check(self) -> None:
        check_integer("MinFrequency.count", self.count, 1, 2**24)  # exact in float32
        check_integer("MinFrequency.counters", self.counters, 1)


@dataclass(frozen=True, kw_only=True)
class Storage:
    dtype: torch.dtype = torch.float32
    """Of the rows. 16-bit rows are updated in float32 and rounded stochastically."""
    device_bytes: int | None = None
    """The most device memory that rows and their optimizer state take on one rank.

    The hottest rows get it, and the rest are in pinned host memory: with 0, all of them.
    """
    reserve: bool = False
    """Allocate the whole capacity when the optimizer is made."""

    def _check(self) -> None:
        check_choice("Storage.dtype", self.dtype, torch.float32, torch.bfloat16, torch.float16)
        if self.device_bytes is not None:
            check_integer("Storage.device_bytes", self.device_bytes, 0)
        check_choice("Storage.reserve", self.reserve, True, False)
