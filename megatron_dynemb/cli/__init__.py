"""The `dynemb` command. Each subcommand is a module with `add_arguments` and `run`.

Those modules import torch and Megatron only inside functions, so help and errors come at once.
"""

import argparse
import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from megatron_dynemb.cli import (
    doctor,
    evaluate,
    exporting,
    importing,
    inspecting,
    rank,
    recommend,
    train,
)
from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.errors import TableError

_COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "recommend": recommend,
    "rank": rank,
    "inspect": inspecting,
    "export": exporting,
    "import": importing,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    # No abbreviations: a flag added later could make a working one ambiguous.
    parser = _Parser(
        prog="dynemb", description="Sharded embedding tables for Megatron-Core.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", title="commands", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(
                name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
            )
        )
    arguments = parser.parse_args(argv)
    atexit.register(gc.freeze)  # or Python spends a second on collecting torch as it exits
    try:
        return _COMMANDS[arguments.command].run(arguments)
    except (CommandError, TableError) as error:
        print(f"dynemb {arguments.command}: error: {error}", file=sys.stderr)
        return error.status if isinstance(error, CommandError) else 1
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print(f"dynemb {arguments.command}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
