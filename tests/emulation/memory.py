"""Device memory and pinned memory. Both lie on the host, and live as long as CUDA's would."""

import ctypes
import sys

import torch

from tests.emulation import streams

FRESH, FREED = 0x7B, 0xFB  # huge as floats, and out of range as indices and addresses
HOST = torch.device("cpu")

pinned = {}
on_device = {}
"""The size of each live block, by its address."""
_watchers = []

_storage_at = torch._C._construct_storage_from_data_pointer
_empty = torch.empty


class Block:
    """Owns a storage's bytes, and gives them up when torch's caching allocator could reuse them."""

    def __init__(self, host, is_pinned):
        self.host, self.is_pinned = host, is_pinned
        self.stream = None if is_pinned else streams.current_stream()
        self.users = set()
        _register(host.data_ptr(), host.nbytes(), is_pinned)

    def __del__(self, exiting=sys.is_finalizing):
        if exiting():
            return
        host, is_pinned = self.host, self.is_pinned
        owners = {self.stream, *self.users} - {None}

        def poison():
            ctypes.memset(host.data_ptr(), FREED, host.nbytes())
            _register(host.data_ptr(), 0, is_pinned)

        _after([each for each in owners if each.work], poison)


def _after(busy, action):
    """Calls `action` once each of these streams has run the work that it has now."""
    left = len(busy) + 1

    def arrive():
        nonlocal left
        left -= 1
        if left == 0:
            action()

    for each in busy:
        each.enqueue(arrive)
    arrive()


def _register(address, size, is_pinned):
    blocks = pinned if is_pinned else on_device
    if size:
        blocks[address] = size
    else:
        blocks.pop(address, None)
    for watcher in _watchers:
        watcher(address, size, is_pinned)


def watch(watcher):
    """Has it told of each block: the address, the size (0 once freed) and whether it is pinned."""
    _watchers.append(watcher)
    for blocks in (on_device, pinned):
        for address, size in list(blocks.items()):
            watcher(address, size, blocks is pinned)


def _own(host, device):
    storage = _storage_at(host.data_ptr(), device, host.nbytes())
    storage.block = Block(host, is_pinned=device == HOST)
    return storage


def new_storage(size, device):
    host = torch.UntypedStorage(size, device=HOST)
    ctypes.memset(host.data_ptr(), FRESH, size)
    return _own(host, device)


def block_of(tensor):
    return getattr(tensor.untyped_storage(), "block", None)


def is_pinned(tensor, device=None):
    return tensor.is_cpu and block_of(tensor) is not None


def record_stream(tensor, stream):
    block_of(tensor).users.add(stream)


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def alias(tensor):
    """A host tensor over the same bytes."""
    storage = tensor.untyped_storage()
    if hasattr(storage, "block"):
        host = storage.block.host
    elif tensor.is_cpu:
        host = storage
    else:
        host = _storage_at(storage.data_ptr(), HOST, storage.nbytes())
    return _empty(0, dtype=tensor.dtype, device=HOST).set_(host, *_layout(tensor))


_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset


def point(tensor, storage, like):
    """Lays a device tensor over `storage`. The CPU's kernel for that reads no memory."""
    return _SET.redispatch(_CPU, tensor, storage, *_layout(like))


def adopt(host):
    """Turns a new host tensor into a device tensor, without a copy."""
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return point(tensor, _own(host.untyped_storage(), tensor.device), host)


def scribble(host):
    storage = host.untyped_storage()
    ctypes.memset(storage.data_ptr(), FRESH, storage.nbytes())
    return host


def pin(host, device=None):
    if is_pinned(host):
        return host
    copy = host.detach().clone()
    storage = _own(copy.untyped_storage(), HOST)
    return _empty(0, dtype=host.dtype, device=HOST).set_(storage, *_layout(copy))
