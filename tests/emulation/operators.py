"""torch's operators on the emulated device: the CPU's kernels, under CUDA's rules."""

import ctypes
import functools

import torch
from torch import Tensor

from tests.emulation import memory, streams
from tests.emulation.memory import HOST, adopt, alias

aten = torch.ops.aten
generator = torch.Generator()

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = {"index", "index_put", "_index_put_impl", "_unsafe_index"}
_TAKE_HOST_SCALARS = {"fill", "masked_fill", "index_fill", "where", "isin", *_INDEXING}
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}


def on_device(value):
    return isinstance(value, Tensor) and not value.is_cpu


def each_tensor(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(each_tensor(function, item) for item in value)
    return value


class _Rules:
    """What CUDA allows an operator, worked out once from its schema."""

    def __init__(self, op):
        self.name = op._schema.name.removeprefix("aten::").removesuffix("_")
        arguments = op._schema.arguments
        self.names = [each.name for each in arguments]
        self.written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self.tensors = {each.name for each in arguments if str(each.type) == "Tensor"}
        if torch._C._should_allow_numbers_as_tensors(op._schema.name.removeprefix("aten::")):
            self.tensors = set()
        family = getattr(aten, self.name, op.overloadpacket)
        overloads = [getattr(family, each) for each in family.overloads()]
        self.takes_host_scalars = self.name in _TAKE_HOST_SCALARS or any(
            torch.Tag.pointwise in each.tags for each in overloads
        )
        self.random = torch.Tag.nondeterministic_seeded in op.tags

    def check_host_tensor(self, name, tensor):
        if name == "indices" and self.name in _INDEXING:
            streams.note("waits", "copy of an index to the device")
        elif tensor.dim() > 0 or name in self.written or not self.takes_host_scalars:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{streams.NAME}:0 and cpu! (argument {name} of {self.name})"
            )

    def waits(self, given):
        if self.name in _INDEXING:
            masks = [i for i in given["indices"] if on_device(i) and i.dtype == torch.bool]
            # Writing one host scalar under a mask is a masked fill.
            fills = "values" in given and given["values"].is_cpu
            return bool(masks) and not fills
        if self.name == "repeat_interleave":
            return given.get("output_size") is None
        return self.name in _WAITING


_rules = functools.cache(_Rules)


def run(op, *args, **kwargs):
    """Runs the CPU's kernel on aliases, after all that the current stream has queued."""
    rules = _rules(op)
    given = dict(zip(rules.names, args, strict=False)) | kwargs
    if given.get("generator") is not None:
        raise RuntimeError(f"Expected a '{streams.NAME}' device type for generator but found 'cpu'")
    sources, outputs = {}, []

    def to_host(name, tensor):
        if tensor.is_cpu:
            rules.check_host_tensor(name, tensor)
            return tensor
        # An empty output may be resized, which the storage of an alias cannot be.
        grows = name in rules.written and name != "self" and tensor.numel() == 0
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST) if grows else None
        host = alias(tensor) if host is None else host
        sources[id(host)] = tensor, host
        if name in rules.written:
            outputs.append((tensor, host))
        return host

    def convert(name, value):
        if name in rules.tensors and isinstance(value, int | float):
            dtype = torch.float64 if isinstance(value, float) else None
            return torch.tensor(value, dtype=dtype, device=HOST)
        if isinstance(value, torch.device):
            return HOST
        return each_tensor(functools.partial(to_host, name), value)

    args = [convert(name, value) for name, value in zip(rules.names, args, strict=False)]
    kwargs = {name: convert(name, value) for name, value in kwargs.items()}
    streams.note("operations", rules.name)
    if rules.waits(given):
        streams.note("waits", rules.name)
    streams.current_stream().run()
    result = _with_own_generator(op, args, kwargs) if rules.random else op(*args, **kwargs)
    for tensor, host in outputs:
        if host.shape != tensor.shape:
            alias(_resize(tensor, host.shape)).copy_(host.clone())
    return each_tensor(lambda t: sources[id(t)][0] if id(t) in sources else _new(t), result)


def _new(host):
    shared = host.untyped_storage().data_ptr() in memory.on_device
    return adopt(host.clone() if shared else host)


def _with_own_generator(op, args, kwargs):
    state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(state)


def _allocate(op, *args, **kwargs):
    if kwargs.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return adopt(memory.scribble(op(*args, **kwargs | {"device": HOST})))


def _resize(tensor, size, memory_format=None):
    if tensor.shape == tuple(size):
        return tensor
    like = torch.empty(size, dtype=tensor.dtype, device="meta")
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    needed = like.nbytes + offset * tensor.itemsize
    if needed > storage.nbytes():
        streams.current_stream().run()
        old, storage = storage, memory.new_storage(needed, tensor.device)
        ctypes.memmove(storage.data_ptr(), old.data_ptr(), old.nbytes())
    return memory.point(tensor, storage, like.as_strided(size, like.stride(), offset))


def _later(function, target, *args):
    """Queues a write. It may run under any mode of torch, and must be seen by none."""

    def task():
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            function(target, *args)

    streams.note("operations", "copy or fill")
    streams.current_stream().enqueue(task)


def _copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):
        return _fill(target, source)
    if source.shape != target.shape:
        source = source.expand(target.shape)
    if target.numel() == 0:
        return target
    stream = streams.current_stream()
    host = next((tensor for tensor in (target, source) if tensor.is_cpu), None)
    origin = alias(source)
    if host is not None and memory.is_pinned(host):
        memory.record_stream(host, stream)
    elif host is source:
        origin = origin.clone()  # the driver stages pageable memory before it returns
    elif host is target:
        non_blocking = False
    _later(Tensor.copy_, alias(target), origin)
    if host is not None and not non_blocking:
        stream.synchronize("copy to the host" if host is target else "copy to the device")
    return target


def _fill(target, value=0):
    _later(Tensor.fill_, alias(target), value)
    return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    layout = memory_format or torch.preserve_format
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=layout)
    if target.is_meta:
        return target
    if target.is_cpu and non_blocking:
        target = memory.pin(memory.scribble(target))
    return _copy(target, source, non_blocking)


def _without_memory(op, *args, **kwargs):
    return op.redispatch(_CPU, *args, **kwargs)


def _forget_storage(tensor):
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return memory.point(tensor, empty.untyped_storage(), empty)


def _autocast(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype(streams.NAME)
    with torch.autocast(streams.NAME, enabled=False):
        return op(*each_tensor(lambda tensor: tensor.to(dtype), args), **kwargs)


def register(library, fallbacks):
    special = {"copy_": _copy, "_to_copy": _to_copy, "resize_": _resize, "set_": _forget_storage}
    special |= {"fill_.Scalar": _fill, "zero_": _fill}
    ways = dict.fromkeys(["empty.memory_format", "empty_strided"], _allocate)
    for name in (
        *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
        *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
        "is_set_to",
    ):
        ways[name] = _without_memory
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    # A generic kernel would win over the fallback, and round differently from the CPU's own.
    generic = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::") and any(has(name, key) for key in generic):
            ways.setdefault(name.removeprefix("aten::"), run)
    for name, way in ways.items():
        special.setdefault(name, functools.partial(_call, way, name))
    for name, function in special.items():
        library.impl(name, function, "PrivateUse1")
    fallbacks.fallback(run, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "matmul", "mm", "bmm", "addmm"):
        library.impl(name, functools.partial(_call, _autocast, name), "AutocastPrivateUse1")


@functools.cache
def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _call(way, name, /, *args, **kwargs):
    return way(_operator(name), *args, **kwargs)
