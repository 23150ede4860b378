"""Steps that every rank of the job takes, whether it holds tables or not."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from megatron_dynemb.errors import TableError
from megatron_dynemb.parallel.binding import timeout_of

T = TypeVar("T")

_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # for each default group


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _over_the_host() -> Any:
    """All ranks over gloo. It raises when one has died, where NCCL waits and ends the process."""
    world: Any = dist.group.WORLD
    if "cpu:" in dist.get_backend_config(world):
        return world
    if world not in _host_groups:
        _host_groups[world] = dist.new_group(timeout=timeout_of(world), backend="gloo")
    return _host_groups[world]


def gather(what: str, action: Callable[[], T]) -> list[T]:
    """Each rank's result. Collective over all ranks: if the action fails on any, all raise."""
    result, failure, problem = None, None, None
    try:
        result = action()
    except Exception as error:
        failure = error
        problem = str(error) if isinstance(error, TableError) else f"{what}: {error!r}"
    reports: list[Any] = [(what, problem, result)] * rank_and_size()[1]
    if len(reports) > 1:
        try:
            dist.all_gather_object(reports, reports[0], _over_the_host())
        except RuntimeError as error:
            lost = f"{what}: another rank has died or never arrived ({error})"
            raise TableError(problem or lost) from error
    for rank, (theirs, problem, _) in enumerate(reports):
        if problem is not None:
            everywhere = all(report[1] == problem for report in reports)
            raise TableError(problem if everywhere else f"{problem} (on rank {rank})") from failure
        if theirs != reports[0][0]:
            raise TableError(f"ranks disagree: rank 0 reached {reports[0][0]}, {rank} {theirs}")
    return [report[2] for report in reports]


def each(what: str, action: Callable[[], T]) -> T:
    """As `gather`, but the result stays on its rank."""
    results: list[T] = []
    gather(what, lambda: results.append(action()))
    return results[0]


def first(what: str, action: Callable[[], T]) -> T:
    """Rank 0 acts, and all get its result. Collective over all ranks."""
    results: list[Any] = gather(what, lambda: action() if rank_and_size()[0] == 0 else None)
    return results[0]
