"""Show what files hold and what will hurt in training, or print a config to start from."""

import argparse
import json
import sys

from jaggraph import DataError
from jaggraph._apps.inspect.names import printable
from jaggraph._apps.source import add_source_flags, source_of

_DEFAULT_NODE_LIMIT = 128
# A config deals with these hazards by its own settings, or does not read the columns that have them.
_HAZARDS_NOT_SHOWN_WITH_CONFIG = ("missing", "truncation", "unreadable")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILES",
        help="Parquet, ROOT, Arrow, HDF5, XYZ, CSV, NumPy or JSON files, or folders, globs or URLs",
    )
    parser.add_argument(
        "--columns",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="only these columns, in full, as names or glob patterns (default: all)",
    )
    parser.add_argument(
        "--label",
        metavar="COLUMN",
        help="the label, or a pattern for one-hot columns (default: the one column that is plainly named so)",
    )
    parser.add_argument(
        "--limit",
        type=int,
        metavar="NODES",
        help=f"the node limit to warn about (default: {_DEFAULT_NODE_LIMIT}), and to put in the config",
    )
    parser.add_argument(
        "--sample",
        type=int,
        default=100_000,
        metavar="EVENTS",
        help="about how many events to read (default: %(default)s); large events get fewer",
    )
    add_source_flags(parser)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the report as JSON")
    output.add_argument("--config", action="store_true", help="print a data config for jaggraph-train")


def run(args: argparse.Namespace) -> None:
    _check_positive("--limit", args.limit)
    _check_positive("--sample", args.sample)

    # The steps need awkward, which `--help` and `convert` should not have to wait for.
    from jaggraph._apps.inspect.reading import UnreadableFiles

    try:
        text = _output(args)
    except UnreadableFiles:
        raise  # The message is printable already, and must keep its line for each file.
    except DataError as error:
        # The message may quote a column's name, which can hold any character.
        raise DataError(printable(str(error))) from None

    # What the terminal cannot encode is shown as an escape.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _check_positive(flag: str, value: int | None) -> None:
    if value is not None and value < 1:
        raise ValueError(f"{flag} must be at least 1, not {value}.")


def _output(args: argparse.Namespace) -> str:
    """Returns the report or the config. A config's warnings go to stderr, so that stdout can be saved."""
    # These are imported late for the same reason as in `run`.
    from jaggraph._apps.inspect.config import starter_config
    from jaggraph._apps.inspect.findings import examine
    from jaggraph._apps.inspect.hazards import find_hazards
    from jaggraph._apps.inspect.report import as_json, as_text

    source = source_of(args.files, args)
    findings = examine(source, args.columns, args.label, args.sample)
    hazards = find_hazards(findings, args.limit or _DEFAULT_NODE_LIMIT)

    if args.config:
        config = starter_config(findings, hazards, args.limit)
        for hazard in hazards:
            if hazard.kind not in _HAZARDS_NOT_SHOWN_WITH_CONFIG:
                print(f"Warning: {printable(hazard.message)}", file=sys.stderr)
        return config

    report = as_json(findings, hazards)
    if args.json:
        return json.dumps(report, indent=2)
    return as_text(report, in_full=args.columns is not None)
