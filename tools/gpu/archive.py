"""The one file that a GPU check leaves. It is whole at every moment, and of a bounded size."""

import json
import zipfile
from pathlib import Path
from typing import Any

from megatron_dynemb.files import replacing

MOST_BYTES = 16 << 20
_FOR_LOGS = MOST_BYTES - (2 << 20)  # the rest is for the summary, and zip's own records
_PATTERNS = "*.log", "*.jsonl", "*.json", "*/metrics.json", "demo/curves.png"
_CUT = b"\n[the middle of this file is left out]\n"


def write(archive: Path, folder: Path, summary: dict[str, Any]) -> None:
    """Replaces the archive by one with the summary and the folder's logs as they are now."""
    sizes = {file: file.stat().st_size for each in _PATTERNS for file in folder.glob(each)}
    room = _FOR_LOGS
    with (
        replacing(archive) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed,
    ):
        packed.writestr("summary.json", json.dumps(summary, indent=1))
        # The smallest first, so that the long ones share what those leave.
        for done, file in enumerate(sorted(sizes, key=sizes.__getitem__)):
            content = _ends_of(file, room // (len(sizes) - done))
            packed.writestr(str(file.relative_to(folder)), content)
            room -= len(content)


def _ends_of(path: Path, most: int) -> bytes:
    with path.open("rb") as file:
        start = file.read(most + 1)
        if len(start) <= most:
            return start
        half = (most - len(_CUT)) // 2
        file.seek(-half, 2)
        return start[:half] + _CUT + file.read(half)
