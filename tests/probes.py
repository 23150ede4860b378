"""Small pieces that many tests use: a one-table model, errors as values, and a log of traffic."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_dynemb as de
from megatron_dynemb.comm.shared_memory import SharedMemory


def zero_table(dim=2, *, name="t", lr=1.0, **options):
    """An embedding whose rows start at zero under SGD, so a row is minus its summed gradient."""
    table = de.Table(name, dim, init=de.Constant(), optimizer=de.SGD(lr=lr), **options)
    embedding = de.Embedding(table)
    return table, embedding, de.EmbeddingOptimizer(embedding)


def ids(*keys):
    return torch.tensor(keys, dtype=torch.int64)


def first_column(table, *keys):
    return table.read(ids(*keys))[:, 0].tolist()


def error_of(function, *args, **kwargs):
    """The message of the `TableError` that the call raises, or None."""
    try:
        function(*args, **kwargs)
    except de.TableError as error:
        return str(error)
    return None


class Collective(NamedTuple):
    kind: str  # "handshake", "keys", "rows", "gradients", or the name of another operation
    sent_bytes: int


def describe_all_to_all(message, splits):
    kinds = {torch.int64: "keys", torch.float32: "rows", torch.uint8: "gradients"}
    kind = kinds.get(message.dtype, str(message.dtype)) if splits else "handshake"
    return Collective(kind, message.nbytes)


class _Log(TorchDispatchMode):
    """Listens at torch's dispatcher, which every collective of every process group passes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.c10d.alltoall_base_.default:
            self.calls.append(describe_all_to_all(args[1], args[4]))
        elif op.namespace == "c10d":
            self.calls.append(Collective(op.__name__, 0))
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def traffic(*, shared_memory=True):
    """Yields a list that gains an entry for each collective, by default also in shared memory."""
    through_memory = SharedMemory.all_to_all

    def all_to_all(memory, received, message, recv_counts, send_counts):
        log.calls.extend([describe_all_to_all(message, send_counts)] * shared_memory)
        through_memory(memory, received, message, recv_counts, send_counts)

    with _Log() as log, mock.patch.object(SharedMemory, "all_to_all", all_to_all):
        yield log.calls


def kinds(calls):
    return [call.kind for call in calls]


@contextlib.contextmanager
def asynchronous_transfers():
    """Yields the transfers of rows started in the block, each noting when it is waited for."""
    real, started = dist.all_to_all_single, []

    def all_to_all(*args, **kwargs):
        work = real(*args, **kwargs)
        if work is not None and args[1].is_floating_point():
            started.append(work := mock.Mock(wraps=work))
        return work

    with mock.patch.object(dist, "all_to_all_single", all_to_all):
        yield started
