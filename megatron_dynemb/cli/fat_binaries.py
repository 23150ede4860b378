"""Reads which architectures a library has GPU code for. It needs no CUDA tool."""

import re
import struct
from pathlib import Path

# A fat binary starts with its magic number, version 1 and a header size of 16, then its own size.
_START = re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16))
_ENTRY = struct.Struct("<H2xIQ12xI")  # kind, header size, payload size, architecture
_KINDS = {1: "compute", 2: "sm"}


def architectures(library: Path) -> list[list[str]]:
    """For each compiled file, names such as `sm_90` for machine code and `compute_90` for PTX."""
    data, files = library.read_bytes(), []
    for start in re.finditer(_START, data):
        at, found = start.end() + 8, set()
        end = at + int.from_bytes(data[start.end() : at], "little")
        while at + _ENTRY.size <= min(end, len(data)):
            kind, header, payload, number = _ENTRY.unpack_from(data, at)
            if kind not in _KINDS or header < _ENTRY.size:
                break
            found.add((kind == 1, number, f"{_KINDS[kind]}_{number}"))
            at += header + payload
        if found:
            files.append([name for *_, name in sorted(found)])
    return files
