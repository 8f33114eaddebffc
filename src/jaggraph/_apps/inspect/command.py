"""Show what files hold and what will hurt in training, or print a config to start from."""

import argparse
import json
import sys

from jaggraph._apps.inspect.names import BadFiles, printable
from jaggraph._apps.source import add_source_flags, source_of
from jaggraph._errors import DataError

_USUAL_LIMIT = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILES",
        help="Parquet, ROOT, Arrow, HDF5, XYZ or CSV files, or folders, globs or URLs",
    )
    add(
        "--columns",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="only these columns, in full, as names or glob patterns (default: all)",
    )
    add(
        "--label",
        metavar="COLUMN",
        help="the label, or a pattern for one-hot columns (default: the one column that is plainly named so)",
    )
    add(
        "--limit",
        type=int,
        metavar="NODES",
        help=f"the node limit to warn about (default: {_USUAL_LIMIT}), and to put in the config",
    )
    add(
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
    for flag, value in (("--limit", args.limit), ("--sample", args.sample)):
        if value is not None and value < 1:
            raise ValueError(f"{flag} must be at least 1, not {value}.")
    try:
        text = _output(args)
    except BadFiles:
        raise
    except DataError as error:
        raise DataError(printable(str(error))) from None
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _output(args: argparse.Namespace) -> str:
    # These import awkward, which `--help` and `convert` should not have to wait for.
    from jaggraph._apps.inspect.config import starter_config
    from jaggraph._apps.inspect.findings import examine
    from jaggraph._apps.inspect.hazards import find_hazards
    from jaggraph._apps.inspect.report import as_text, document

    findings = examine(source_of(args.files, args), args.columns, args.label, args.sample)
    hazards = find_hazards(findings, args.limit or _USUAL_LIMIT)
    if args.config:
        text = starter_config(findings, hazards, args.limit)
        for hazard in (each for each in hazards if each.kind not in ("missing", "truncation", "unreadable")):
            print(f"Warning: {printable(hazard.message)}", file=sys.stderr)
        return text
    report = document(findings, hazards)
    return json.dumps(report, indent=2) if args.json else as_text(report, args.columns is not None)
