"""Table keys for ids that are text."""

import re
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
import torch

# Saved tables hold these keys, so the rule of a version never changes.
HASH_VERSION = 1

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def hash_keys(ids: Iterable[str]) -> torch.Tensor:
    """The int64 key of each id, the same in every process, on every machine and in every release.

    The key is the 8-byte BLAKE2b digest of the id's UTF-8, read as a little-endian signed integer.
    An id that spells an int64 as `str` does, such as "7" but not "007", keeps that value, so an id
    has one key whether a file holds it as a number or as text.
    """
    if isinstance(ids, str | bytes):
        raise TypeError(f"hash_keys takes many ids: call hash_keys([{ids!r}]) for one")
    return torch.from_numpy(np.fromiter(map(_key, ids), dtype=np.int64))


def _key(text: str) -> int:
    if not isinstance(text, str):
        raise TypeError(f"hash_keys takes strings, found the {type(text).__name__} {text!r}")
    if _PLAIN_INTEGER.fullmatch(text) and -(2**63) <= (value := int(text)) < 2**63:
        return value
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)
