"""Arrays with an entry for each event. They lie in files and are mapped, so they may exceed memory.

Code that goes over such an array does so with `blocks`, and never makes a temporary of its size.
"""

import contextlib
import itertools
import mmap
import os
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from megatron_dynemb.errors import TableError
from megatron_dynemb.recipes.arrays import Ints, offsets_of

Array = NDArray[Any]

BLOCK_BYTES = 1 << 23
_LARGE_BYTES = 1 << 26
_BYTES_A_WRITE = 1 << 16
"""Linux caches a file in pieces as large as its writes, and reading one value maps a whole one."""
_SAMPLES_FOR_A_PART = 32
_large_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_large_maps_lock = threading.Lock()


class Spool:
    """An array that is written piece by piece, to a temporary file that has no name."""

    def __init__(self, dtype: DTypeLike = np.int64, row_shape: tuple[int, ...] = ()) -> None:
        self._like, self._rows = np.zeros((0, *row_shape), dtype), 0
        with _disk_errors():
            self._file = tempfile.TemporaryFile(prefix="dynemb-")  # noqa: SIM115
        self._close = weakref.finalize(self, _discard, self._file)

    def __len__(self) -> int:
        return self._rows

    def append(self, rows: ArrayLike) -> None:
        self.write(self._rows, rows)

    def write(self, start: int, rows: ArrayLike) -> None:
        rows = np.ascontiguousarray(rows, self._like.dtype)
        with _disk_errors():
            self._file.seek(start * _row_bytes(self._like))
            self._file.write(rows.reshape(-1).view(np.uint8).data)
        self._rows = max(self._rows, start + len(rows))

    def finish(self) -> Array:
        """Returns the array. Its file is gone once it is."""
        shape = self._rows, *self._like.shape[1:]
        with _disk_errors():
            self._file.flush()
            has_bytes = os.fstat(self._file.fileno()).st_size > 0
            array = (
                np.memmap(self._file, self._like.dtype, "r+", shape=shape) if has_bytes else None
            )
        self._close()
        return np.zeros(shape, self._like.dtype) if array is None else _tracked(array)


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # A full disk has been reported already.
        file.close()


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot write among the temporary files: {error.strerror}"
        raise TableError(f"{problem}. Set TMPDIR to a folder with room") from error


def _tracked(array: np.memmap) -> Array:
    if array.nbytes >= _LARGE_BYTES and isinstance(array.base, mmap.mmap):
        with _large_maps_lock:
            _large_maps.add(array.base)
    return np.asarray(array)


def _row_bytes(array: Array) -> int:
    return array.itemsize * int(np.prod(array.shape[1:]))


def release_pages() -> None:
    """Takes what has been read of large arrays out of this process's resident set.

    The system keeps those pages cached while it has room. Schedulers count resident pages against
    a job's memory, even though the system could drop them.
    """
    with _large_maps_lock:
        maps = [*_large_maps]
    for each in maps:
        each.madvise(mmap.MADV_DONTNEED)


def spans(length: int, size: int) -> Iterator[slice]:
    """Cuts a range into slices, and releases the pages that were read for each."""
    for start in range(0, length, size):
        yield slice(start, min(start + size, length))
        release_pages()


def blocks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Yields the same consecutive rows of each array."""
    size = max(BLOCK_BYTES // max(8, *map(_row_bytes, arrays)), 1)
    for span in spans(len(arrays[0]), size):
        yield tuple(array[span] for array in arrays)


def transformed(function: Callable[..., Array], *arrays: Array) -> Array:
    """Applies a function to each block, and returns its results concatenated."""
    like = function(*(array[:0] for array in arrays))
    result = Spool(like.dtype, like.shape[1:])
    for block in blocks(*arrays):
        result.append(function(*block))
    return result.finish()


def numbered(count: int, step: int = 1, first: int = 0) -> Ints:
    """Returns `first + step * np.arange(count)`."""
    result = Spool()
    for span in spans(count, BLOCK_BYTES // 8):
        result.append(first + step * np.arange(span.start, span.stop))
    return result.finish()


def bounds_of(array: Ints) -> tuple[int, int]:
    """Returns the lowest and the highest value."""
    lows, highs = zip(*((each.min(), each.max()) for (each,) in blocks(array)), strict=True)
    return int(min(lows)), int(max(highs))


def splitters_of(keys: Ints, size: int) -> Ints:
    """Samples keys that cut these into ranges of about `size` rows."""
    rng, size = np.random.default_rng(0), max(size, len(keys) >> 15)
    share = _SAMPLES_FOR_A_PART / size
    samples = [rng.choice(each, int(len(each) * share)) for (each,) in blocks(keys)]
    ordered = np.sort(np.concatenate([keys[:0], *samples]))
    return ordered[_SAMPLES_FOR_A_PART::_SAMPLES_FOR_A_PART]


def partitioned(keys: Ints, splitters: Ints, columns: Sequence[Array]) -> Iterator[list[Array]]:
    """Yields the rows of each range of keys, lowest first. Within a range they keep their order.

    It is the first pass of a sort that needs memory for one range only.
    """
    if not len(splitters):
        yield from [[*columns]] * (len(keys) > 0)
        return
    kind = np.min_scalar_type(len(splitters))  # NumPy sorts up to 16 bits by radix.
    parts = transformed(lambda some: splitters.searchsorted(some, "right").astype(kind), keys)
    count = len(splitters) + 1
    ends = offsets_of(np.sum([np.bincount(each, minlength=count) for (each,) in blocks(parts)], 0))
    row = np.dtype([(str(at), each.dtype, each.shape[1:]) for at, each in enumerate(columns)])
    spool, cursors = Spool(row), ends[:-1].copy()
    for its_parts, *cells in blocks(parts, *columns):
        rows, order = np.empty(len(its_parts), row), its_parts.argsort(kind="stable")
        for at, each in enumerate(cells):
            rows[str(at)] = each[order]
        sizes = np.bincount(its_parts, minlength=count)
        offsets = offsets_of(sizes)
        for part in np.flatnonzero(sizes):
            spool.write(cursors[part], rows[offsets[part] : offsets[part + 1]])
        cursors += sizes
    rows = spool.finish()
    for start, end in itertools.pairwise(np.unique(ends)):
        yield [np.ascontiguousarray(rows[str(at)][start:end]) for at in range(len(columns))]
        release_pages()


def save_folder(folder: Path, arrays: Mapping[str, Array | None]) -> None:
    """Writes an .npy file for each array, which `map_folder` maps."""
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        if array is not None:
            with (folder / f"{name}.npy").open("wb") as file:
                _write_npy(file, array)


def map_folder(folder: Path) -> dict[str, Array]:
    """Maps the arrays copy-on-write, since torch takes no array that is read-only."""
    return {path.stem: _tracked(np.load(path, "c")) for path in sorted(folder.glob("*.npy"))}


def save_npz(path: Path, arrays: Mapping[str, Array | None]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            if array is not None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    _write_npy(file, array)


def load_npz(file: IO[bytes]) -> dict[str, Array]:
    """Copies the arrays to temporary files, since those in an archive are not aligned."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                np.lib.format.read_magic(member)
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                spool = Spool(np.uint8)
                while piece := member.read(BLOCK_BYTES):
                    spool.append(np.frombuffer(piece, np.uint8))
            arrays[name.removesuffix(".npy")] = np.frombuffer(spool.finish(), dtype).reshape(shape)
    return arrays


def _write_npy(file: IO[bytes], array: Array) -> None:
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    for (block,) in blocks(array):
        data = memoryview(block.tobytes())
        for start in range(0, len(data), _BYTES_A_WRITE):
            file.write(data[start : start + _BYTES_A_WRITE])
