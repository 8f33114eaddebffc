"""The flags that say how files make events, which `convert` and `inspect` share."""

import argparse
import re
from collections.abc import Sequence
from glob import has_magic
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from jaggraph._apps.arguments import separated
from jaggraph._expressions.terms import FILE
from jaggraph._files.secrets import without_secrets
from jaggraph._settings.public import checked
from jaggraph._settings.source import Join, Source


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    hits = parser.add_mutually_exclusive_group()
    hits.add_argument(
        "--group-by",
        action="append",
        default=[],
        metavar="KEY[,KEY...]",
        help="the files have one row per hit, and these columns name the event",
    )
    hits.add_argument(
        "--event-per-file",
        action="store_true",
        help="the files have one row per hit, and each is one event; "
        "a joined TABLE that is a glob then has a file for each event",
    )
    parser.add_argument(
        "--join",
        action="append",
        default=[],
        metavar="TABLE:KEY[,KEY...]",
        help="add the columns of a table that has one row per KEY; repeatable",
    )
    parser.add_argument(
        "--options",
        metavar="YAML",
        help="more settings of a Source, such as '{csv: {skip_rows: 2}, define: {label: 1}}'",
    )


def source_of(files: Sequence[str], args: argparse.Namespace) -> Source:
    if not all(text.strip(",") for text in args.group_by):
        raise ValueError("--group-by needs the name of a column.")
    try:
        options: dict[str, Any] = checked(dict[str, Any], yaml.safe_load(args.options or "{}"), "--options")
    except yaml.YAMLError as error:
        raise ValueError(f"--options is not YAML: {without_secrets(str(error))}") from None
    group_by = [FILE] if args.event_per_file else separated(args.group_by, ())
    if "files" in options or (group_by and "group_by" in options):
        raise ValueError("--options cannot say again what the files are, or how they are grouped.")
    more: dict[str, Any] = checked(dict[str, Any], options.get("join") or {}, "--options: join")
    joins = flagged_joins(args, taken=set(more)) | more
    return checked(
        Source, {"files": files, "group_by": group_by or None} | options | {"join": joins}, "--options"
    )


def flagged_joins(args: argparse.Namespace, taken: set[str]) -> dict[str, Join]:
    """The joins of `--join`, each named after its table."""
    joins: dict[str, Join] = {}
    for text in args.join:
        table, _, key = text.rpartition(":")
        # Before the path of a URL, a colon starts a port or a password.
        if not table or not key.strip(",") or key.startswith("//") or re.search("://[^/]*$", table):
            raise ValueError(
                f'--join takes TABLE:KEY, such as truth.parquet:event_no, not "{without_secrets(text)}".'
            )
        keys = {name: name for name in separated([key], ())}
        if args.event_per_file and "file" in keys:
            keys[FILE] = keys.pop("file")
        elif args.event_per_file and has_magic(without_secrets(table)) and not Path(table).exists():
            keys[FILE] = FILE
        name = table_name(table)
        while name in joins or name in taken:
            name += "_"
        joins[name] = Join(table, keys if any(a != b for a, b in keys.items()) else list(keys))
    return joins


def table_name(table: str) -> str:
    """A word for a table: `truth` for `truth.csv`, `truth/*.parquet` and `in/*-truth.csv.gz`."""
    before, *after = re.split(r"[*?]+|\[.*?\]", without_secrets(table))
    ends = (each.partition(".")[0] for each in after[-1:])
    name = re.sub(r"\W+", "_", next(filter(None, ends), "")).strip("_")
    return name or re.sub(r"\W+", "_", Path(before).stem).strip("_") or "joined"
