"""Train an HSTU recommender on grocery purchases and compare it with two baselines."""

import argparse
import functools
import os
import tempfile
import warnings
from collections.abc import Callable

from megatron_dynemb.cli.extras import RECIPES_ADVICE, missing_for_recipes
from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.cli.ranks import run_on_ranks
from megatron_dynemb.recipes.config import TrainConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = TrainConfig()
    for flag, default, parse, meaning in (
        ("--steps", defaults.steps, _whole_number(1, 10**9), "optimizer steps"),
        ("--ranks", 2, _whole_number(1, defaults.batch_size), "processes that share the work"),
        (
            "--microbatches",
            defaults.microbatches,
            _whole_number(1, defaults.batch_size),
            "microbatches on each rank in a step",
        ),
        ("--seed", defaults.seed, _whole_number(0, 2**32 - 1), "seed of weights and data order"),
    ):
        parser.add_argument(
            flag, type=parse, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--validate",
        action="store_true",
        help="for tuning: drop each household's last basket and evaluate on the one before",
    )
    parser.add_argument(
        "--checkpoint",
        metavar="FOLDER",
        help="save there, and resume from the checkpoint that is there, on any number of ranks",
    )
    parser.add_argument(
        "--save-interval",
        type=_whole_number(1, 10**9),
        metavar="N",
        help=f"steps between saves; the last step is saved too (default: {defaults.save_interval})",
    )


def run(arguments: argparse.Namespace) -> int:
    config = TrainConfig(
        steps=arguments.steps,
        microbatches=arguments.microbatches,
        seed=arguments.seed,
        validate=arguments.validate,
        checkpoint=arguments.checkpoint,
        save_interval=arguments.save_interval or TrainConfig.save_interval,
    )
    if config.checkpoint is None and arguments.save_interval is not None:
        raise CommandError("--save-interval needs --checkpoint", status=2)
    if arguments.ranks * config.microbatches > config.batch_size:
        raise CommandError(
            f"--ranks {arguments.ranks} times --microbatches {config.microbatches} is more than "
            f"the {config.batch_size} households of a step: lower one of them",
            status=2,
        )
    if missing := missing_for_recipes():
        raise CommandError(f"{' and '.join(missing)} not installed: {RECIPES_ADVICE}")
    if config.checkpoint is not None:
        _check_checkpoint(config.checkpoint, config)
    run_on_ranks(functools.partial(_rank_main, config), ranks=arguments.ranks)
    return 0


def _check_checkpoint(folder: str, config: TrainConfig) -> None:
    """Finds a folder that is of no use before the run, not at its first save."""
    from megatron_dynemb.recipes.resuming import saved_step

    if saved_step(config) < config.steps:
        try:
            os.makedirs(folder, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise CommandError(f"cannot save in {folder!r}: {error.strerror}", status=2) from None


def _rank_main(config: TrainConfig) -> None:
    # Megatron warns on every rank about GPU libraries that a CPU job cannot use, and torch about
    # calls that Megatron makes. A user of this command can act on neither.
    with warnings.catch_warnings(action="ignore"):
        from megatron_dynemb.recipes import job
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed\.")
    job.run(config)


def _whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if low <= (value := int(text)) <= high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(
            f"expected a whole number from {low} to {high}, got {text!r}"
        )

    return parse
