"""The keys that replicas have touched since their last sync, for all tables at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.comm.group import Group
from megatron_dynemb.config import LFU
from megatron_dynemb.store import NO_SCORE, Records, shard_list, upload
from megatron_dynemb.store.shard_list import Keys
from megatron_dynemb.table.groups import label_of
from megatron_dynemb.table.sharded_table import ShardedTable

_KEY, _USES, _STORED, _SCORE = range(4)  # the columns of what a replica reports of its dirty keys


class DirtyKeys(NamedTuple):
    """Those of all replicas of one table, in ascending order."""

    rows: Records  # the "keys" that some replica has stored, and their "scores"
    admission_counts: Records  # of the others


def log_step(tables: Sequence[ShardedTable]) -> None:
    """Logs the step's keys and their counted uses. It must precede admission."""
    if not (tables := [table for table in tables if table.placement.averaging_group.size > 1]):
        return
    sets = [table.step.owner_grads for table in tables]
    keys_N, uses_N = (torch.cat([each.array(name) for each in sets]) for name in ("keys", "uses"))
    logs = torch.stack([keys_N, uses_N - 1], 1).split([len(each) for each in sets])
    for table, log_N2 in zip(tables, logs, strict=True):
        table.replica.log_step(log_N2)


def shorten_logs(tables: Sequence[ShardedTable]) -> None:
    """Merges long logs by key, so that they do not grow with the steps between syncs."""
    if tables := [table for table in tables if table.replica.has_long_log]:
        keys, uses_N = _merged_logs(tables)
        logs = torch.stack([keys.keys_N, uses_N], 1).split(keys.count_by_table())
        for table, log_N2 in zip(tables, logs, strict=True):
            table.replica.replace_log(log_N2)


def _merged_logs(tables: Sequence[ShardedTable]) -> tuple[Keys, Tensor]:
    """Returns the distinct touched keys, and their counted uses."""
    log_N2 = torch.cat([log for table in tables for log in table.replica.logs])
    lengths = [sum(map(len, table.replica.logs)) for table in tables]
    touched = (log_N2[:, 1] >= 0).nonzero()[:, 0]
    keys, inverse = Keys.in_runs(log_N2[:, 0], lengths, len(tables)).select(touched).unique()
    return keys, _reduce(keys, inverse, log_N2[touched, 1], "sum")


def _reduce(keys: Keys, inverse_N: Tensor, values_N: Tensor, how: str) -> Tensor:
    merged = torch.zeros_like(keys.keys_N)
    return merged.scatter_reduce_(0, inverse_N, values_N, how, include_self=False)


def exchange(group: Group, tables: list[ShardedTable]) -> list[DirtyKeys]:
    """Replicas tell each other their dirty keys and their time. Collective, in one message."""
    report_N4, counts = _report(tables)
    scores = [NO_SCORE if t.clock.latest_score is None else t.clock.latest_score for t in tables]
    heads = torch.tensor([[*head, 0, 0] for head in zip(counts, scores, strict=True)], device="cpu")
    mine = torch.cat([upload(heads, report_N4.device), report_N4])
    received = group.all_gather_v(mine, label=label_of("sync", tables))

    heads_RT4 = torch.stack([message[: len(tables)] for message in received]).cpu()
    latest = heads_RT4[:, :, 1].amax(0).tolist()
    for table, count, score in zip(tables, counts, latest, strict=True):
        table.counters.add_bytes_sent(count * 4 * mine.itemsize * (group.size - 1))
        if score != NO_SCORE:
            table.clock.note_score(score)
    reports_N4 = torch.cat([message[len(tables) :] for message in received])
    keys = Keys.in_runs(reports_N4[:, _KEY], heads_RT4[:, :, 0].flatten().tolist(), len(tables))
    first = int(heads_RT4[: group.rank, :, 0].sum())
    return _merge(tables, keys, reports_N4, slice(first, first + len(report_N4)))


def _report(tables: list[ShardedTable]) -> tuple[Tensor, list[int]]:
    """Returns the rows of all tables, and how many each has."""
    keys, uses_N = _merged_logs(tables)
    stored_N, scores_N, _ = shard_list.find([table.shard for table in tables], keys)
    matters_N = stored_N | (uses_N > 0)
    report_N4 = torch.stack([keys.keys_N, uses_N, stored_N.long(), scores_N], 1)
    return report_N4[matters_N], keys.count_by_table(matters_N)


def _merge(
    tables: list[ShardedTable], reported: Keys, reports_N4: Tensor, mine: slice
) -> list[DirtyKeys]:
    keys, inverse = reported.unique()
    uses = _reduce(keys, inverse, reports_N4[:, _USES], "sum")
    stored = _reduce(keys, inverse, reports_N4[:, _STORED], "amax").bool()
    scores = _reduce(keys, inverse, reports_N4[:, _SCORE], "amax")
    facts = [[isinstance(table.spec.eviction, LFU), table.clock.steps] for table in tables]
    by_uses, steps = upload(torch.tensor(facts, device="cpu"), uses.device)[keys.places_N].T
    scores += uses * by_uses  # between syncs, LFU's scores stand still

    # This replica's admission counts have its own uses already.
    uses.index_add_(0, inverse[mine], reports_N4[mine, _USES], alpha=-1)
    if any(table.admission_counts is not None for table in tables):
        shards = [t.shard if t.admission_counts is None else t.admission_counts for t in tables]
        uses += shard_list.find(shards, keys).counts_N

    rows = _by_table(keys, stored, scores=scores)
    waiting = _by_table(keys, ~stored, weights=uses.float(), scores=steps)
    return [*map(DirtyKeys, rows, waiting)]


def _by_table(keys: Keys, chosen_N: Tensor, **fields: Tensor) -> list[Records]:
    index, counts = chosen_N.nonzero()[:, 0], keys.count_by_table(chosen_N)
    split = {
        name: field[index].split(counts) for name, field in {"keys": keys.keys_N, **fields}.items()
    }
    return [{name: parts[t] for name, parts in split.items()} for t in range(len(counts))]
