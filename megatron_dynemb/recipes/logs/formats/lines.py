"""Reads a file of text, which may be compressed, as a stream or line by line."""

import codecs
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from megatron_dynemb.recipes.logs.cells import decode
from megatron_dynemb.recipes.logs.errors import LogError

LONGEST_LINE = 1 << 24
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_HEAD_LINES = 100


class Lines:
    """`head` has the first lines that are not empty, with their numbers from 1."""

    def __init__(self, local: Path) -> None:
        self._local = local
        with local.open("rb") as file:
            start = file.read(4)
        self._compression = next((c for m, c in _COMPRESSIONS.items() if start.startswith(m)), None)
        with pa.input_stream(local, compression=self._compression) as stream:
            self._utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        self.head = list(islice(self.filled(), _HEAD_LINES))

    def stream(self) -> pa.NativeFile:
        stream = pa.input_stream(self._local, compression=self._compression)
        return pa.transcoding_input_stream(stream, "utf-16", "utf-8") if self._utf16 else stream

    def __iter__(self) -> Iterator[str]:
        # Latin-1 keeps every byte as it is, so that `decode` can take each line by itself.
        with io.TextIOWrapper(self.stream(), "latin-1") as text:
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), start=1):
                if len(line) == LONGEST_LINE:
                    raise LogError(f"line {number}: it is longer than {LONGEST_LINE >> 20} MiB")
                yield decode(line.encode("latin-1")).removeprefix("\ufeff")

    def filled(self) -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in enumerate(self, start=1) if line.strip())
