"""Train an HSTU recommender on grocery purchases and compare it with two baselines."""

import argparse
import functools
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


def run(arguments: argparse.Namespace) -> int:
    config = TrainConfig(
        steps=arguments.steps,
        microbatches=arguments.microbatches,
        seed=arguments.seed,
        validate=arguments.validate,
    )
    if arguments.ranks * config.microbatches > config.batch_size:
        raise CommandError(
            f"--ranks {arguments.ranks} times --microbatches {config.microbatches} is more than "
            f"the {config.batch_size} households of a step: lower one of them",
            status=2,
        )
    if missing := missing_for_recipes():
        raise CommandError(f"{' and '.join(missing)} not installed: {RECIPES_ADVICE}")
    run_on_ranks(functools.partial(_rank_main, config), ranks=arguments.ranks)
    return 0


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
