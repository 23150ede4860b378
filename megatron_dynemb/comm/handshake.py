"""What ranks tell each other as an operation opens, and what they say if it cannot go on.

A handshake is an all-to-all of one fixed size. It carries which operation this is, an error flag,
and the sizes of the messages that follow. So ranks that disagree, or of which one has failed, all
raise. They would otherwise hang, or read each other's messages as their own.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

JOINED = "no more batches (de.join)"
"""The label of a rank that only serves the lookups of the others."""

_MAX_LISTED_RANKS, _MAX_LISTED_ERRORS = 8, 4


def tag_of(label: str) -> int:
    return zlib.crc32(label.encode())


JOINED_TAG = tag_of(JOINED)


class Header(NamedTuple):
    """What a rank tells all others, besides its send counts."""

    tag: int = 0  # a hash of the operation's label
    failed: int = 0
    joinable: int = 0  # if a rank in `de.join` can take part, the index of one of the tables
    full: int = 0  # a working set is past its bound
    evaluating: int = 0  # missing keys may read as zeros
    pooling: int = 0  # unless 0, this rank would pool bags on their owners
    volume: int = 0  # how much this rank is about to send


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

    @classmethod
    def of(cls, recv_counts_WT: Tensor, headers: list[Header], joined: int) -> Self:
        """Takes the headers of the ranks that have not joined."""
        most = Header(*map(max, Header(), *headers)) if headers else Header()
        flags = bool(most.full), bool(most.evaluating), bool(most.pooling)
        alike = not joined and all(header.pooling == most.pooling for header in headers)
        return cls(recv_counts_WT, most.volume, *flags, alike, joined, most.joinable)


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
