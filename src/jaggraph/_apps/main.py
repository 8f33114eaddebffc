"""The entry point of the `jaggraph` command."""

import argparse
import sys
from collections.abc import Sequence

from jaggraph._apps.convert import command as convert
from jaggraph._apps.inspect import command as inspect

# Each module has `add_arguments(parser)` and `run(args)`, and its docstring is its help.
_COMMANDS = {"inspect": inspect, "convert": convert}

_EXIT_SUCCESS = 0
_EXIT_FAILURE = 1
_EXIT_INTERRUPTED = 130  # what a shell reports for a program that Ctrl-C has ended


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit status."""
    args = _build_parser().parse_args(argv)
    try:
        _COMMANDS[args.command].run(args)
    except (ValueError, OSError) as error:  # A DataError is a ValueError.
        print(f"jaggraph {args.command}: {error}", file=sys.stderr)
        return _EXIT_FAILURE
    except KeyboardInterrupt:
        print(f"jaggraph {args.command}: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
    return _EXIT_SUCCESS


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaggraph",
        description="Tools for files of variable-size events. To train, use the command jaggraph-train.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        subparser = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(subparser)
    return parser
