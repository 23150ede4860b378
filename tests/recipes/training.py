"""Runs `dynemb train` as a user would, except that its ranks come from a pool."""

import contextlib
import io
import json
import signal
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist

from megatron_dynemb import cli
from megatron_dynemb.errors import TableError
from megatron_dynemb.recipes import registry


class Outcome(NamedTuple):
    printed: str
    results: list
    """Each rank's: the number of the signal that stopped it, or 0, or its error's message."""


def train_on(pool, command, *, signals=None, load_recipe=registry.load_recipe):
    """`signals` maps (rank, step) to a signal that the rank gets during that step.

    `load_recipe` stands in for the registry's on every rank, to train on other data.
    """
    outcomes = []

    def run_on_ranks(main, *, ranks, **launch):
        printed, results = zip(
            *pool(ranks).run(_on_rank, main, signals or {}, load_recipe), strict=True
        )
        assert not any(printed[1:])
        outcomes.append(Outcome(printed[0], list(results)))

    with mock.patch.object(cli.ranks, "run_on_ranks", run_on_ranks):
        assert cli.main(["train", "--device", "cpu", *command.split()]) == 0
    return outcomes[0]


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def _on_rank(main, signals, load_recipe):
    from megatron_dynemb.recipes.run import trainer
    from tests.mcore import groups

    def start_megatron(job):
        before = set(groups._REGISTERED)
        device = start(job)
        groups._made.extend(group for group in groups._REGISTERED if group not in before)
        return device

    def signalled_step(self, number):
        if (dist.get_rank(), number) in signals:
            signal.raise_signal(signals[dist.get_rank(), number])
        return step(self, number)

    start, step = trainer._start_megatron, trainer.Trainer.step
    # A shell starts background jobs with Ctrl-C ignored, and a stopped run keeps its handlers.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with (
        mock.patch.object(trainer, "_start_megatron", start_megatron),
        mock.patch.object(trainer.Trainer, "step", signalled_step),
        mock.patch.object(registry, "load_recipe", load_recipe),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            result = main()
        except TableError as error:
            result = str(error)
    groups.end_groups()
    return printed.getvalue(), result
