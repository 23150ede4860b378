"""A group of ranks, and its collectives. Every operation opens with a handshake.

Handshakes and sums are host tensors and go over gloo. Other messages go over the backend for the
device that they are on. Shared memory can replace gloo's all-to-all.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dynemb.comm.handshake import JOINED_TAG, Handshake, Header, Report, explain, tag_of
from megatron_dynemb.comm.objects import all_gather_object
from megatron_dynemb.comm.shared_memory import SharedMemory
from megatron_dynemb.comm.transfer import Transfer, reporting_lost_ranks
from megatron_dynemb.errors import TableError
from megatron_dynemb.kernels import HOST
from megatron_dynemb.store import allocate

T = TypeVar("T")

_HEADER_SIZE = len(Header._fields)


class Group:
    """Collectives over `ranks`. With one rank nothing is sent, and no process group is needed.

    A `label` is an operation in words. Ranks compare labels, and errors quote them.

    Attributes:
        ranks: The members' ranks in the job. `rank` is this one's position among them.
        sort_key: The order in which all ranks go through several groups.
        async_process_group: For long asynchronous messages, so that handshakes need not queue.
    """

    def __init__(
        self,
        ranks: Sequence[int] = (0,),
        rank: int = 0,
        process_group: Any = None,
        async_process_group: Any = None,
    ) -> None:
        self.ranks, self.rank, self.size = tuple(ranks), rank, len(ranks)
        self.sort_key = self.ranks, False
        self.shared_memory: SharedMemory | None = None
        self._process_group, self.async_process_group = process_group, async_process_group
        self.handshake_device = HOST
        self._num_counts = 1  # in a handshake; the first is for sizes that belong to no table
        self._label = ""  # of the last handshake
        self._last_error: Callable[[], TableError | None] = lambda: None  # a weak reference

    @classmethod
    def over(cls, process_group: Any) -> Self:
        """Uses a process group that others use too, and that may have no backend for the host."""
        ranks = dist.get_process_group_ranks(process_group)
        group = cls(ranks, dist.get_rank(process_group), process_group, process_group)
        if "cpu" not in (backends := dist.get_backend_config(process_group)):
            group.handshake_device = torch.device(backends.partition(":")[0])
        return group

    def use_shared_memory(self, memory: SharedMemory | None) -> None:
        """Makes this the group of tables that ask for shared memory, even if there is none."""
        self.shared_memory, self.sort_key = memory, (self.ranks, True)

    def new_table_index(self) -> int:
        """Adds a count to every later handshake. All ranks add theirs in the same order."""
        self._num_counts += 1
        return self._num_counts - 1

    def handshake(
        self,
        label: str,
        table_indices: Sequence[int] | None = None,
        send_counts_WT: Tensor | None = None,
        header: Header = Header(),  # noqa: B008 - immutable
        *,
        device: torch.device = HOST,
        error: str | None = None,
    ) -> Handshake:
        """Collective. Raises on all ranks if any passes an `error`, or is doing something else.

        Args:
            table_indices: The tables of the counts, both ways. Unset, the result has all tables'.
            send_counts_WT: How many items of each of those tables this rank will send to each.
            device: Where those items are. Ranks that differ in it would use different backends.
        """
        self._label = label
        if self.size == 1:
            if error is not None:
                raise TableError(error)
            counts_WT = (
                allocate((1, 0), torch.int64, HOST) if send_counts_WT is None else send_counts_WT
            )
            return Handshake.of(counts_WT, [header], 0)
        # Two models may have tables of one name, and only the indices tell them apart.
        plain = table_indices is None and device.type == "cpu"
        tag = tag_of(label if plain else f"{label} {table_indices} {device.type}")
        # numpy, since a torch operation on so few numbers takes several times as long.
        mine = np.zeros((self.size, _HEADER_SIZE + self._num_counts), np.int64)
        mine[:, :_HEADER_SIZE] = header._replace(tag=tag, failed=error is not None)
        if send_counts_WT is not None:
            mine[:, _HEADER_SIZE:][:, table_indices] = send_counts_WT.numpy()
        try:
            theirs = self._exchange_handshakes(mine)
        except TableError as lost:
            raise TableError(error or str(lost)) from lost.__cause__

        headers = [Header(*h) for h in theirs[:, :_HEADER_SIZE].tolist() if h[0] != JOINED_TAG]
        joined = self.size - len(headers)
        if any(h.failed or h.tag != headers[0].tag or (joined and not h.joinable) for h in headers):
            reports = self.all_gather_object(Report(self.ranks[self.rank], label, error))
            raise self._remember(TableError(explain(reports, dist.get_world_size())))
        counts = theirs[:, _HEADER_SIZE:]
        counts = counts if table_indices is None else counts[:, table_indices]
        return Handshake.of(torch.from_numpy(counts.copy(order="C")), headers, joined)

    def _exchange_handshakes(self, mine: np.ndarray) -> np.ndarray:
        message = torch.from_numpy(mine)
        if self.handshake_device is HOST:
            received = torch.from_numpy(theirs := np.empty_like(mine))
            self._start(received, message, [], [], self._process_group).wait()
            return theirs
        ones = [1] * self.size
        transfer = self.all_to_all_single(message.to(self.handshake_device), ones, ones)
        return transfer.received.cpu().numpy()

    def _remember(self, error: TableError) -> TableError:
        self._last_error = weakref.ref(error)  # its traceback would keep tensors alive
        return error

    def all_ranks_have(self, error: Exception) -> bool:
        """Whether the error needs no handshake: one has raised it, or there is no other rank."""
        return isinstance(error, TableError) and (self.size == 1 or error is self._last_error())

    def all_to_all_single(
        self,
        message: Tensor,
        send_counts: list[int],
        recv_counts: list[int],
        *,
        async_op: bool = False,
    ) -> Transfer:
        """As torch's, for counts that a handshake has settled. Collective."""
        if self.size == 1:
            return Transfer(message)
        received = allocate((sum(recv_counts), *message.shape[1:]), message.dtype, message.device)
        arguments = received, message, recv_counts, send_counts
        if async_op:
            return self._start(*arguments, self.async_process_group)
        if message.is_cpu:
            return Transfer(self._start(*arguments, self._process_group).wait())
        with reporting_lost_ranks(self._label):  # on the current stream
            dist.all_to_all_single(*arguments, self._process_group)
        return Transfer(received, None, message)

    def _start(
        self,
        received: Tensor,
        message: Tensor,
        recv_counts: list[int],
        send_counts: list[int],
        process_group: Any,
    ) -> Transfer:
        """As in torch, empty counts mean one item for each rank. Only handshakes have those."""
        arguments = received, message, recv_counts, send_counts
        with reporting_lost_ranks(self._label):
            if self.shared_memory is not None and message.is_cpu:
                self.shared_memory.all_to_all(*arguments)  # at once, since only a core can copy
                return Transfer(received)
            work = dist.all_to_all_single(*arguments, process_group, async_op=True)
        return Transfer(received, work, message, self._label)

    def all_to_all_v(
        self, outgoing: Sequence[Tensor], *, label: str, table_index: int = 0
    ) -> list[Tensor]:
        """Sends `outgoing[r]` to rank r, and returns what each rank has sent here. Collective."""
        if self.size == 1:
            return list(outgoing)
        send_counts, message = [len(part) for part in outgoing], torch.cat(list(outgoing))
        counts_W1 = torch.tensor(send_counts, device="cpu")[:, None]
        handshake = self.handshake(label, [table_index], counts_W1, device=message.device)
        recv_counts = handshake.recv_counts_WT[:, 0].tolist()
        received = self.all_to_all_single(message, send_counts, recv_counts).received
        return list(received.split(recv_counts))

    def all_gather_v(self, items: Tensor, *, label: str) -> list[Tensor]:
        """Returns every rank's items, which may differ in number. Collective."""
        return self.all_to_all_v([items] * self.size, label=label)

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's value. Collective, and follows a handshake."""
        if self.size == 1:
            return [value]
        with reporting_lost_ranks(self._label):
            return all_gather_object(value, self._process_group)

    def all_reduce(self, values: list[Any], dtype: torch.dtype, *, label: str) -> list[Any]:
        """Returns the sums of the ranks' numbers. Collective."""
        if self.size == 1:
            return values
        self.handshake(label)
        total = torch.tensor(values, dtype=dtype, device=self.handshake_device)
        with reporting_lost_ranks(label):
            dist.all_reduce(total, group=self._process_group)
        return total.tolist()


ALONE = Group()
"""The group of a rank that works by itself."""


class raise_on_all_ranks:
    """Wraps local work. If the block raises on any rank of the groups, it raises on all of them.

    With several groups, each rank passes what it has learnt in one on to the next. This is a class
    because every lookup enters two, and a generator's context costs several times as much.

    Args:
        deferred: A handshake of the same group follows the block, so a rank that has succeeded
            sends nothing here, and hears of an error there.
    """

    __slots__ = "_deferred", "_groups", "_label"

    def __init__(self, label: str, *groups: Group, deferred: bool = False) -> None:
        self._label, self._groups, self._deferred = label, groups, deferred

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None and self._deferred:
            return
        if not isinstance(error, Exception | None):
            return
        failure, groups = error, self._groups
        if error is not None and groups[0].all_ranks_have(error):
            groups = groups[1:]
        for group in groups:
            try:
                group.handshake(self._label, error=None if failure is None else self._text(failure))
            except TableError as shared:
                failure = shared
        if failure is not None and failure is not error:
            expected = isinstance(error, TableError | None)
            raise failure from (failure.__cause__ if expected else error)

    def _text(self, error: Exception) -> str:
        return str(error) if isinstance(error, TableError) else f"{self._label}: {error!r}"
