"""What ranks tell each other as an operation opens, and what they say if it cannot go on.

A handshake is an all-to-all of one fixed size. It carries which operation this is, an error flag,
and the sizes of the messages that follow. So ranks that disagree, or of which one has failed, all
raise. They would otherwise hang, or read each other's messages as their own.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

JOINED = "no more batches (de.join)"
"""The label of a rank that only serves the lookups of the others."""

_MAX_LISTED_RANKS, _MAX_LISTED_ERRORS = 8, 4


def tag_of(label: str) -> int:
    return zlib.crc32(label.encode())


JOINED_TAG = tag_of(JOINED)


class Header(NamedTuple):
    """What a rank tells all others, besides its send counts.

    `failed` and `volume` may be one-element tensors that a kernel is still writing.
    """

    tag: int = 0  # a hash of the operation's label
    failed: int | Tensor = 0
    joinable: int = 0  # if a rank in `de.join` can take part, the index of one of the tables
    full: int = 0  # a working set is past its bound
    evaluating: int = 0  # missing keys may read as zeros
    pooling: int = 0  # unless 0, this rank would pool bags on their owners
    volume: int | Tensor = 0  # how much this rank is about to send


HEADER_SIZE = len(Header._fields)


class Handshake(NamedTuple):
    """What every rank knows after a handshake."""

    recv_counts_WT: Tensor  # how many items of each table each rank will send to this one
    volume: int  # the largest of any rank
    full: bool  # on any rank, like the next two
    evaluating: bool
    pooling: bool
    pooling_alike: bool  # every rank is here, and has the same `pooling` in its header
    joined: int  # how many ranks are in `de.join`
    table_index: int  # of one of the tables, if the operation is joinable
    read: Tensor | None  # the host's copy of what the handshake was given to read

    @classmethod
    def alone(cls, counts_1T: Tensor, header: Header, read: Tensor | None) -> Self:
        flags = bool(header.full), bool(header.evaluating), bool(header.pooling)
        return cls(counts_1T, int(header.volume), *flags, True, 0, header.joinable, read)

    @classmethod
    def of(cls, headers_WH: np.ndarray, recv_counts_WT: Tensor, read: Tensor | None) -> Self | None:
        """Returns None if a rank has failed, or if the ranks are doing different things."""
        here = headers_WH[headers_WH[:, 0] != JOINED_TAG]
        joined, low, high = len(headers_WH) - len(here), Header(), Header()
        if len(here):
            low, high = Header(*here.min(0).tolist()), Header(*here.max(0).tolist())
            if low.failed or high.failed or low.tag != high.tag or (joined and not low.joinable):
                return None
        flags = bool(high.full), bool(high.evaluating), bool(high.pooling)
        alike = not joined and low.pooling == high.pooling
        return cls(recv_counts_WT, int(high.volume), *flags, alike, joined, high.joinable, read)


class DeviceParts(NamedTuple):
    """The columns of a handshake's message that are on a GPU, and their values."""

    columns: list[int]
    values: list[Tensor]  # each with a row for every rank


def compose(
    header: Header,
    table_indices: Sequence[int] | None,
    counts_WT: Tensor | None,
    shape: tuple[int, int],
) -> tuple[np.ndarray, DeviceParts]:
    """Lays a handshake out: for each rank, the header and then a count for each table index."""
    # numpy, since a torch operation on so few numbers takes several times as long.
    message, parts = np.zeros(shape, np.int64), DeviceParts([], [])
    for name in ("failed", "volume"):
        if isinstance(value := getattr(header, name), Tensor):
            parts.columns.append(Header._fields.index(name))
            parts.values.append(value.expand(shape[0], 1))
            header = header._replace(**{name: 0})
    message[:, :HEADER_SIZE] = header
    if counts_WT is not None and table_indices is not None:
        if counts_WT.is_cpu:
            message[:, HEADER_SIZE:][:, table_indices] = counts_WT.numpy()
        else:
            parts.columns.extend(HEADER_SIZE + index for index in table_indices)
            parts.values.append(counts_WT)
    return message, parts


class Report(NamedTuple):
    """What a rank was doing, which ranks gather once a handshake has shown a problem."""

    rank: int
    label: str
    error: str | None


def explain(reports: Sequence[Report], job_size: int) -> str:
    """Returns the message that all ranks raise: the errors, or else what each rank was doing."""
    failed = [report for report in reports if report.error is not None]
    ranks_by_text = defaultdict(list)
    for rank, label, error in failed or reports:
        ranks_by_text[error or label].append(rank)
    if failed:
        # An error that is passed on from another group names its ranks already.
        texts = [
            text
            if " (on rank" in text or len(ranks) == job_size
            else f"{text} (on {name_ranks(ranks)})"
            for text, ranks in ranks_by_text.items()
        ]
        return "; ".join(texts[:_MAX_LISTED_ERRORS]) + "; ..." * (len(texts) > _MAX_LISTED_ERRORS)
    if len(ranks_by_text) == 1:
        return (
            f"ranks disagree: all reached {reports[0].label}, but in different models or copies, "
            "or with a table on the CPU of some and on the GPU of others"
        )
    calls = (f"{name_ranks(ranks)} reached {label}" for label, ranks in ranks_by_text.items())
    return (
        f"ranks disagree: {'; '.join(calls)}. These operations are collective: every rank makes "
        "the same calls in the same order, with an empty input if it has none. For evaluation "
        "with different numbers of batches, use `with de.join(model):`"
    )


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]}-{ranks[-1]}"
    listed = ", ".join(map(str, ranks[:_MAX_LISTED_RANKS]))
    return f"ranks {listed}" + ", ..." * (len(ranks) > _MAX_LISTED_RANKS)
