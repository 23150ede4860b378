"""The first step of saving, loading and exporting, which involve every rank of the job."""

from collections.abc import Callable
from operator import attrgetter
from typing import TypeVar

from megatron_dynemb.comm import job, process_groups
from megatron_dynemb.comm.group import Group, raise_on_all_ranks
from megatron_dynemb.errors import TableError
from megatron_dynemb.nn.model import Model, states_of
from megatron_dynemb.table.groups import all_groups

T = TypeVar("T")


def begin(label: str, model: Model, check_arguments: Callable[[], T]) -> T:
    """Returns what `check_arguments` does, or raises on all ranks. Collective over all ranks.

    It shakes hands in the tables' own groups first. A rank that is still training waits there, so
    it and this one can tell that they disagree.
    """
    with raise_on_all_ranks(label, *sorted(_groups_of(model), key=attrgetter("sort_key"))):
        pass
    return job.each(label, check_arguments)


def _groups_of(model: Model) -> set[Group]:
    try:
        return set(all_groups([table for table in states_of(model) if table.is_placed]))
    except TableError:  # the check reports it, but must first meet the ranks that have a model
        return process_groups.made_for_this_rank()
