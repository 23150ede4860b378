"""Chooses what carries each rank's handshakes. It sends nothing: all ranks make the same choice."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from megatron_dynemb.comm import job, process_groups
from megatron_dynemb.comm.process_groups import Transport
from megatron_dynemb.config import TableSpec
from megatron_dynemb.errors import table_error


class Model(Protocol):
    """One rank's tables."""

    @property
    def specs(self) -> Mapping[str, TableSpec]: ...
    @property
    def device_types(self) -> set[str]: ...


def choose(models: Sequence[Model]) -> list[Transport]:
    """Returns one transport for all tables of each rank.

    With two, ranks that disagree or fail could each wait on another one, for ever.
    """
    backends = process_groups.accelerator_backends()
    device_types = set().union(*(model.device_types for model in models))
    on_host = device_types <= {"cpu"}
    if not job.may_use_gloo():
        default = Transport(next(iter(backends)))
    elif len(device_types) == 1 and device_types <= backends.keys():
        default = Transport(device_types.pop())
    else:
        default = Transport()
    settings = [_shared_memory_setting(model.specs) for model in models]
    explicit = set(settings) - {None}
    auto = explicit.pop() if len(explicit) == 1 else on_host and job.may_use_gloo()
    shared = Transport(shared_memory=True)
    return [shared if (auto if each is None else each) else default for each in settings]


def _shared_memory_setting(specs: Mapping[str, TableSpec]) -> bool | None:
    """Returns the value that the tables state, or None if all say "auto"."""
    names = {spec.exchange.shared_memory: name for name, spec in specs.items()}
    if True in names and False in names:
        problem = f"it has Exchange.shared_memory=True, and table {names[False]!r} has False"
        raise table_error(names[True], f"{problem}; a model's tables must agree")
    if True in names and not job.may_use_gloo():
        problem = "Exchange.shared_memory needs a gloo process group, and those are disabled"
        raise table_error(names[True], problem)
    return True if True in names else False if False in names else None
