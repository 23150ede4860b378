"""Kernels of pooling on the owner, where a feature's bags have one part for each owner.

A lookup has ranks times features parts, which is too many for a tensor each. So these kernels take
NumPy arrays of jobs, whose fields are sizes and addresses. An address of 0 is null. The caller
keeps the memory alive. None of them waits for a GPU.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from megatron_dynemb.kernels.library import SetView, address, device_of, empty, native, run
from megatron_dynemb.kernels.lookup import Features


def _struct(fields: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in fields.split()])


# csrc/common/bags.h describes these.
PART_HEADER = _struct("num_ids num_bags flags")
SPLIT = _struct("table flags headers ids scores weights bounds bag_sizes")
PART = _struct("feature first_id num_ids num_bags mean counted scores weights bounds rows")
ROW_SUM = _struct("out num_rows dim num_terms divisors")
_SEGMENT_COPY = _struct("to source bytes")


def jobs(struct: np.dtype, shape: int | tuple[int, ...], **fields: object) -> np.ndarray:
    """Returns an array of structs. The fields are broadcast to its shape, and the rest are 0."""
    array = np.zeros(shape, struct)
    for name, values in fields.items():
        array[name] = values
    return array


def _host_address(array: np.ndarray) -> "native.Address":
    assert array.flags.c_contiguous
    return cast("native.Address", array.ctypes.data)


def split_bags(
    features: Features, splits_F: np.ndarray, world: int, num_tables: int, failed: Tensor
) -> Tensor:
    """Sorts each feature's ids by owner, without its padding, and writes where `splits_F` says.

    Sets `failed` to whether an offset is bad. Returns the handshake's `counts_WT` on the device.
    """
    counts_WT = empty((world, num_tables), torch.int64, failed.device)
    inputs = features._native, _host_address(splits_F), world, num_tables
    run(failed.device, native.split_bags, *inputs, address(counts_WT), address(failed))
    return counts_WT


def unpack_counts(counts_WT: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and the 8-byte words that the counts of `split_bags` stand for."""
    return counts_WT.numpy() >> 32, counts_WT.numpy() & 0xFFFF_FFFF


def pool_parts(device: torch.device, features: Features, parts: np.ndarray) -> None:
    """Writes each part's bags to its `rows`."""
    run(device, native.pool_parts, features._native, _host_address(parts), parts.size)


def accumulate_parts(features: Features, parts: np.ndarray, targets: Sequence[SetView]) -> None:
    """Adds the gradient at each part's `rows` to the target of its feature, in order."""
    inputs = features._native, _host_address(parts), parts.size
    run(device_of(targets), native.accumulate_parts, *inputs, targets)


def copy_segments(
    device: torch.device, to: np.ndarray, source: np.ndarray, sizes: np.ndarray
) -> None:
    """Copies `sizes` bytes between each pair of addresses. All are multiples of 4."""
    copies = jobs(_SEGMENT_COPY, sizes.shape, to=to, source=source, bytes=sizes)
    run(device, native.copy_segments, _host_address(copies), copies.size)


def sum_rows(device: torch.device, sums: np.ndarray, terms: np.ndarray) -> None:
    """Adds up each sum's terms in order, and divides. `terms` has the addresses of all sums'."""
    run(device, native.sum_rows, _host_address(sums), sums.size, _host_address(terms))
