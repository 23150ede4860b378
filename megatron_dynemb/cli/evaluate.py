"""Test a finished run of `dynemb train` on later events, beside the baselines."""

import argparse
import json
from dataclasses import asdict, replace

from megatron_dynemb import files
from megatron_dynemb.cli.extras import require_recipes
from megatron_dynemb.cli.flags import (
    add_list_flags,
    add_reading_flags,
    as_usage_errors,
    given_values,
)
from megatron_dynemb.cli.run_settings import for_other_files
from megatron_dynemb.recipes import registry
from megatron_dynemb.recipes.log_settings import LogConfig
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.settings import RecipeError, flag_of, flags_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder or URL that dynemb train wrote")
    parser.add_argument(
        "--data",
        metavar="FILE",
        required=True,
        help="a log, or a folder of logs; its events up to the run's last are left out",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    add_list_flags(parser)
    add_reading_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    require_recipes()
    from megatron_dynemb.recipes.run.reports.printing import as_tables

    folder = RunFolder(files.locate(arguments.run))
    config = folder.read_finished(registry.CONFIG_CLASSES)
    commands, recipe = registry.on_data(config), config.recipe
    assert isinstance(recipe, LogConfig)
    with as_usage_errors():
        changes = for_other_files(recipe) | given_values(recipe, arguments)
        for name in vars(arguments).keys() - {"command", "run", "json", *changes}:
            raise RecipeError(f"{flag_of(name)} is not for a run of {flags_for(recipe.model)}")
        replace(recipe, **changes)
    summary, evaluation = commands.evaluate(folder, changes)
    if arguments.json:
        print(json.dumps({"version": 1, "data": summary, **asdict(evaluation)}, indent=1))
    else:
        print(f"{summary}\n{as_tables(evaluation)}")
    return 0
