"""The entry point of the `jaggraph` command."""

import argparse
import sys
from collections.abc import Sequence

from jaggraph._apps.convert import command as convert
from jaggraph._apps.inspect import command as inspect
from jaggraph._errors import DataError

# Each module has `add_arguments(parser)` and `run(args)`, and its docstring is its help.
_COMMANDS = {"inspect": inspect, "convert": convert}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit status."""
    parser = argparse.ArgumentParser(prog="jaggraph", description="Tools for files of variable-size events.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        _COMMANDS[args.command].run(args)
    except (DataError, ValueError, OSError) as error:
        print(f"jaggraph {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"jaggraph {args.command}: interrupted", file=sys.stderr)
        return 130
    return 0
