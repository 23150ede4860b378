"""A group of ranks that do table operations together.

Every operation starts with a handshake of one fixed size. It carries which operation this is, an
error flag and the sizes of what follows. So ranks that disagree, or of which one has failed, all
raise, where they would otherwise hang or read each other's messages as their own.

Handshakes and sums are on the host and go over gloo, so they never wait for a GPU. Other messages
go over the backend for the device that they are on. Shared memory can replace gloo's all-to-all.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dynemb.errors import TableError
from megatron_dynemb.kernels import HOST
from megatron_dynemb.parallel.shared_memory import SharedMemory
from megatron_dynemb.parallel.transfer import Transfer, reporting_lost_ranks
from megatron_dynemb.store import allocate

if TYPE_CHECKING:
    from megatron_dynemb.parallel.sharded_table import ShardedTable

JOINED = "no more batches (de.join)"


class Header(NamedTuple):
    """What a rank tells all others in a handshake."""

    tag: int = 0
    failed: int = 0
    joinable: int = 0  # if a rank in `de.join` can take part, the column of one of the tables
    full: int = 0  # a working set is past its bound
    evaluating: int = 0  # missing keys may read as zeros
    pooling: int = 0  # unless 0, this rank would pool bags on their owners
    volume: int = 0  # how much this rank is about to send


class Agreement(NamedTuple):
    """What a rank knows after a handshake."""

    counts_WT: Tensor  # how many items of each table each rank will send to this one
    volume: int  # the largest of any rank
    full: bool  # on any rank
    evaluating: bool
    pooling: bool
    pooling_alike: bool  # every rank is here, and has said the same of that
    joined: int  # ranks in `de.join`
    column: int  # of one of the tables, if the operation is joinable


def _summarise(counts_WT: Tensor, headers: list[Header], joined: int) -> Agreement:
    most = Header(*map(max, Header(), *headers)) if headers else Header()
    flags = bool(most.full), bool(most.evaluating), bool(most.pooling)
    alike = not joined and all(header.pooling == most.pooling for header in headers)
    return Agreement(counts_WT, most.volume, *flags, alike, joined, most.joinable)


def in_words(what: str, error: Exception) -> str:
    return str(error) if isinstance(error, TableError) else f"{what}: {error!r}"


def on_device(what: str, device: torch.device) -> str:
    """For an operation whose handshake names no table, though its messages are on their device."""
    return what if device == HOST else f"{what} on {device.type}"


def tag_of(what: str) -> int:
    return zlib.crc32(what.encode())


_JOINED_TAG = tag_of(JOINED)


class Channel:
    """Collectives over `ranks`. With one rank nothing is sent, and no process group is needed."""

    def __init__(
        self,
        ranks: Sequence[int] = (0,),
        rank: int = 0,
        group: Any = None,
        bulk_group: Any = None,
        what: str = "",
    ) -> None:
        self.ranks, self.rank, self.size = tuple(ranks), rank, len(ranks)
        self.memory: SharedMemory | None = None
        self.order = self.ranks, False  # in which all ranks go through several channels
        # Long asynchronous messages have a group of their own, so handshakes need not queue.
        self._group, self.bulk_group = group, bulk_group
        self._what = what
        self._shared_error = ""  # the last that all ranks raised, which needs no second telling
        self.tables: WeakValueDictionary[int, ShardedTable] = WeakValueDictionary()
        self.num_columns = 1  # the first is for sizes that belong to no table

    def share(self, memory: SharedMemory | None) -> None:
        """Makes this the channel of tables that ask for shared memory, even if there is none."""
        self.memory, self.order = memory, (self.ranks, True)

    def add(self, table: "ShardedTable") -> int:
        """Gives the table its column in handshakes. All ranks add tables in the same order."""
        self.tables[self.num_columns] = table
        self.num_columns += 1
        return self.num_columns - 1

    def agree(
        self,
        what: str,
        columns: Sequence[int] | None = None,
        counts_WT: Tensor | None = None,
        header: Header = Header(),  # noqa: B008 - immutable
        error: str | None = None,
        all_columns: bool = False,
    ) -> Agreement:
        """The handshake. Collective; raises on all ranks if any has failed or does another thing.

        `counts_WT` says how many items this rank will send for the tables in `columns`. Without
        `columns`, or with `all_columns`, the answer has every table's.
        """
        self._what, self._shared_error = what, ""
        if self.size == 1:
            if error is not None:
                raise TableError(error)
            counts_WT = allocate((1, 0), torch.int64, HOST) if counts_WT is None else counts_WT
            return _summarise(counts_WT, [header], 0)
        # Two models may have tables of one name, and only the columns tell them apart.
        tag = tag_of(what if columns is None or all_columns else what + self._identify(columns))
        fields = len(header)
        # numpy, since a torch operation on so few numbers takes several times as long.
        mine, theirs = np.zeros((2, self.size, fields + self.num_columns), np.int64)
        mine[:, :fields] = header._replace(tag=tag, failed=error is not None)
        if counts_WT is not None:
            mine[:, fields:][:, columns] = counts_WT.numpy()
        self._start(torch.from_numpy(theirs), torch.from_numpy(mine), [], [], self._group).wait()

        active = [Header(*row) for row in theirs[:, :fields].tolist() if row[0] != _JOINED_TAG]
        joined = self.size - len(active)
        if any(h.failed or h.tag != active[0].tag or (joined and not h.joinable) for h in active):
            self._shared_error = self._explain(what, error)
            raise TableError(self._shared_error)
        counts = (
            theirs[:, fields:] if columns is None or all_columns else theirs[:, fields:][:, columns]
        )
        return _summarise(torch.from_numpy(counts.copy(order="C")), active, joined)

    def _identify(self, columns: Sequence[int]) -> str:
        """Ranks that have tables on different kinds of device would use different backends.

        The tables of one message are on one device.
        """
        return f"{columns}{[self.tables[c].device is HOST for c in columns[:1] if c]}"

    def _explain(self, what: str, error: str | None) -> str:
        reports: list[Any] = [None] * self.size
        dist.all_gather_object(reports, (what, error), group=self._group)
        failed = any(error is not None for _, error in reports)
        ranks_by_text = defaultdict(list)
        for rank, (doing, problem) in zip(self.ranks, reports, strict=True):
            if not failed or problem is not None:
                ranks_by_text[problem or doing].append(rank)
        if failed:
            # An error that is passed on from another group names its ranks already.
            texts = (
                t if " (on rank" in t else f"{t} (on {_name(r)})" for t, r in ranks_by_text.items()
            )
            return "; ".join(texts)
        if len(ranks_by_text) == 1:
            return (
                f"ranks disagree: all reached {what}, but in different models or copies, or with "
                "a table on the CPU of some and on the GPU of others"
            )
        return (
            "ranks disagree: "
            + "; ".join(f"{_name(ranks)} reached {text}" for text, ranks in ranks_by_text.items())
            + ". Table operations are collective: every rank makes the same calls in the same "
            "order, with an empty input if it has no ids. For evaluation with different numbers "
            "of batches, use `with de.join(model):`"
        )

    def sharing_errors(self, what: str) -> "_SharingErrors":
        """Wraps the local work before a handshake. If it fails, the handshake says so."""
        return _SharingErrors(self, what)

    def _pass_on(self, what: str, error: Exception) -> None:
        expected = isinstance(error, TableError)
        if not expected or (self.size > 1 and str(error) != self._shared_error):
            try:
                self.agree(what, error=in_words(what, error))
            except TableError as shared:
                raise shared from (None if expected else error)

    def all_to_all(
        self, message: Tensor, sent: list[int], expected: list[int], *, asynchronous: bool = False
    ) -> Transfer:
        """Sends `sent[r]` items to rank r and gets `expected[r]` from it. Follows a handshake."""
        if self.size == 1:
            return Transfer(message)
        shape = sum(expected), *message.shape[1:]
        received = allocate(shape, message.dtype, message.device)
        if asynchronous:
            return self._start(received, message, expected, sent, self.bulk_group)
        if message.is_cpu:
            return Transfer(self._start(received, message, expected, sent, self._group).wait())
        with reporting_lost_ranks(self._what):  # on the current stream
            dist.all_to_all_single(received, message, expected, sent, self._group)
        return Transfer(received, None, message)

    def _start(
        self, received: Tensor, message: Tensor, expected: list[int], sent: list[int], group: Any
    ) -> Transfer:
        """As in torch, each rank gets one item if there are no sizes. Only handshakes have none."""
        with reporting_lost_ranks(self._what):
            if self.memory is not None and message.is_cpu:  # only a core can copy, so it does now
                self.memory.all_to_all(received, message, expected, sent)
                return Transfer(received)
            work = dist.all_to_all_single(received, message, expected, sent, group, async_op=True)
        return Transfer(received, work, message, self._what)

    def swap(self, what: str, outgoing: list[Tensor]) -> list[Tensor]:
        """Sends `outgoing[r]` to rank r, and returns what each rank has sent here. Collective."""
        if self.size == 1:
            return outgoing
        sent, message = [len(part) for part in outgoing], torch.cat(outgoing)
        sent_W1 = torch.tensor(sent, device="cpu")[:, None]
        got = self.agree(on_device(what, message.device), [0], sent_W1).counts_WT[:, 0].tolist()
        return list(self.all_to_all(message, sent, got).received.split(got))

    def gather(self, what: str, items: Tensor) -> list[Tensor]:
        """Every rank's items, which may differ in number. Collective."""
        return self.swap(what, [items] * self.size)

    def sum(self, what: str, values: list[Any], dtype: torch.dtype) -> list[Any]:
        """Adds up the ranks' values. Collective."""
        if self.size == 1:
            return values
        self.agree(what)
        total = torch.tensor(values, dtype=dtype, device="cpu")
        with reporting_lost_ranks(what):
            dist.all_reduce(total, group=self._group)
        return total.tolist()


class _SharingErrors(NamedTuple):
    """Every lookup enters two of these, and a generator's context costs several times as much."""

    channel: Channel
    what: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):
            self.channel._pass_on(self.what, error)


def _name(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"
