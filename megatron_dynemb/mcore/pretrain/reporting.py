"""Table statistics and phase times, in the log and TensorBoard of ``megatron.training``.

Only ``mcore.pretrain`` imports this, because megatron-core 0.16 has no ``megatron.training``.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.training import get_run_config, get_tensorboard_writer
from megatron.training.callbacks import Callback, CallbackContext

PHASE_TIMERS = ("dynemb-lookup", "dynemb-accumulate", "dynemb-exchange", "dynemb-update")


@dataclass(frozen=True)
class _Totals:
    """One table over the whole job. All but ``rows`` and ``bytes`` are running totals."""

    rows: int
    bytes: int
    inserts: int
    ids: int
    distinct_ids: int
    bytes_sent: int


def _job_totals(optimizer: Any) -> dict[str, _Totals]:
    """Collective over all ranks, so that the rank that writes need not hold the table."""
    names = optimizer.table_names
    held = {table.name: table for table in optimizer.tables}
    stored, traffic = [[0, 0, 0] for _ in names], [[0, 0, 0] for _ in names]
    for index, name in enumerate(names):
        if name in held:
            stage, rank = held[name].stats(), held[name].stats(local=True)
            stored[index] = [stage.rows, stage.bytes, stage.inserts]
            traffic[index] = [rank.ids, rank.distinct_ids, rank.bytes_sent]
    both = torch.tensor([stored, traffic], device=torch.cuda.current_device())
    # Tied stages each hold the whole table, but each makes its own lookups.
    dist.all_reduce(both[0], op=dist.ReduceOp.MAX)
    dist.all_reduce(both[1], op=dist.ReduceOp.SUM)
    return {name: _Totals(*a, *b) for name, a, b in zip(names, *both.tolist(), strict=True)}


class _Interval:
    """Turns running totals into figures for the iterations since the last report."""

    def __init__(self, totals: dict[str, _Totals], iteration: int) -> None:
        self._totals, self._iteration = totals, iteration

    def close(self, totals: dict[str, _Totals], iteration: int) -> dict[str, dict[str, float]]:
        iterations = iteration - self._iteration
        figures = {}
        for name, now in totals.items():
            before = self._totals[name]
            ids, distinct = now.ids - before.ids, now.distinct_ids - before.distinct_ids
            figures[name] = {
                "rows": now.rows,
                "bytes": now.bytes,
                "inserts": (now.inserts - before.inserts) / iterations,
                "bytes-sent": (now.bytes_sent - before.bytes_sent) / iterations,
                "repeated-ids": 1 - distinct / ids if ids else 0.0,
            }
        self._totals, self._iteration = totals, iteration
        return figures


class TableReport(Callback):
    """Reports on the tables of ``optimizer``, and is silent while that is None."""

    def __init__(self) -> None:
        self.optimizer: Any = None
        self._fragments: list[str] = []
        self._scalars: dict[str, float] = {}

    def on_train_start(self, context: CallbackContext) -> None:
        """Collective over all ranks."""
        if self.optimizer is not None:
            totals, iteration = _job_totals(self.optimizer), context.train_state.iteration
            self._log, self._board = _Interval(totals, iteration), _Interval(totals, iteration)
            self._first = True

    def on_train_step_end(self, context: CallbackContext) -> None:
        """Collective over all ranks when a report is due.

        The gathering cannot wait for ``on_tensorboard_log``: only the writing rank runs that.
        """
        if self.optimizer is None:
            return
        logger, iteration = get_run_config().logger, context.train_state.iteration + 1
        log_due = self._first or iteration % logger.log_interval == 0
        board_due = logger.tensorboard_dir and iteration % logger.tensorboard_log_interval == 0
        self._first = False
        if not (log_due or board_due):
            return
        totals = _job_totals(self.optimizer)
        if log_due:
            self._fragments = [
                f" table {name}: {figures['rows']} rows, {figures['inserts']:.1f} inserts,"
                f" {figures['bytes-sent']:.0f} bytes sent,"
                f" {figures['repeated-ids']:.1%} repeated ids |"
                for name, figures in self._log.close(totals, iteration).items()
            ]
        if board_due:
            self._scalars = {
                f"dynemb/{name}/{figure}": value
                for name, figures in self._board.close(totals, iteration).items()
                for figure, value in figures.items()
            }

    def on_log(self, context: CallbackContext) -> None:
        if self.optimizer is not None:
            context.log_fragments.extend(self._fragments)
            if get_run_config().logger.timing_log_level >= 1:
                context.timers_to_log.extend(PHASE_TIMERS)

    def on_tensorboard_log(self, context: CallbackContext) -> None:
        if self.optimizer is not None:
            for tag, value in self._scalars.items():
                get_tensorboard_writer().add_scalar(tag, value, context.train_state.iteration)
