"""The flags that say how files make events, which `convert` and `inspect` share."""

import argparse
import re
from collections.abc import Container, Sequence
from glob import has_magic
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from jaggraph import Join, Source
from jaggraph._apps.arguments import separated
from jaggraph.core import FILE, checked, without_secrets

_WILDCARD = re.compile(r"[*?]+|\[.*?\]")


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `source_of` reads."""
    grouping = parser.add_mutually_exclusive_group()
    grouping.add_argument(
        "--group-by",
        action="append",
        default=[],
        metavar="KEY[,KEY...]",
        help="the files have one row per hit, and these columns name the event",
    )
    grouping.add_argument(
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
    """Returns the `Source` that reads `files` as the flags of `add_source_flags` say."""
    group_by = _group_by_keys(args)
    options = _parse_options(args.options)
    if "files" in options or (group_by and "group_by" in options):
        raise ValueError("--options cannot say again what the files are, or how they are grouped.")

    option_joins: dict[str, Any] = checked(dict[str, Any], options.get("join") or {}, "--options: join")
    flag_joins = _named_joins(args, taken_names=option_joins)
    settings = {
        "files": files,
        "group_by": group_by or None,
        **options,
        "join": {**flag_joins, **option_joins},
    }
    return checked(Source, settings, "--options")


def table_name(table: str) -> str:
    """Returns the name under which the file or glob `table` is joined.

    The name is the text after the last wildcard, or else the stem of the path before the first. So
    `truth.csv`, `truth/*.parquet` and `in/*-truth.csv.gz` all give `truth`.
    """
    pieces = _WILDCARD.split(without_secrets(table))
    if len(pieces) > 1:
        without_suffixes = pieces[-1].partition(".")[0]
        if name := _as_word(without_suffixes):
            return name
    return _as_word(Path(pieces[0]).stem) or "joined"


def _as_word(text: str) -> str:
    """Keeps the letters and digits of `text`, and joins their runs with underscores."""
    return re.sub(r"\W+", "_", text).strip("_")


def _group_by_keys(args: argparse.Namespace) -> list[str]:
    """Returns the keys that name an event, or none if each row is an event."""
    if not all(text.strip(",") for text in args.group_by):
        raise ValueError("--group-by needs the name of a column.")
    if args.event_per_file:
        return [FILE]
    return separated(args.group_by, columns=())


def _parse_options(text: str | None) -> dict[str, Any]:
    try:
        parsed = yaml.safe_load(text or "{}")
    except yaml.YAMLError as error:
        raise ValueError(f"--options is not YAML: {without_secrets(str(error))}") from None
    options: dict[str, Any] = checked(dict[str, Any], parsed, "--options")
    return options


def _named_joins(args: argparse.Namespace, taken_names: Container[str]) -> dict[str, Join]:
    """Returns the join of each `--join`, named after its table. A name that is taken gets an underscore."""
    joins: dict[str, Join] = {}
    for text in args.join:
        table, keys = _split_join_flag(text)
        name = table_name(table)
        while name in joins or name in taken_names:
            name += "_"
        joins[name] = _join_on(table, keys, args.event_per_file)
    return joins


def _split_join_flag(text: str) -> tuple[str, list[str]]:
    """Splits `TABLE:KEY[,KEY...]` into the table and its keys."""
    table, _, keys = text.rpartition(":")
    colon_ends_scheme = keys.startswith("//")
    # Before the path of a URL, a colon starts a port or a password.
    colon_precedes_path = re.search("://[^/]*$", table) is not None
    if not table or not keys.strip(",") or colon_ends_scheme or colon_precedes_path:
        raise ValueError(
            f'--join takes TABLE:KEY, such as truth.parquet:event_no, not "{without_secrets(text)}".'
        )
    return table, separated([keys], columns=())


def _join_on(table: str, keys: list[str], event_per_file: bool) -> Join:
    """Returns the join of `table` on `keys`. Where each file is an event, the file can be a key too."""
    if event_per_file and "file" in keys:
        # The table's column "file" names the file of each event.
        ours_to_theirs = {key: key for key in keys if key != "file"}
        ours_to_theirs[FILE] = "file"
        return Join(table, ours_to_theirs)
    if event_per_file and _is_glob(table) and FILE not in keys:
        # The table has a file for each event, so the files are joined in pairs.
        return Join(table, [*keys, FILE])
    return Join(table, keys)


def _is_glob(path: str) -> bool:
    # The `?` that starts a URL's query is no wildcard, and a file may have a `[` in its name.
    return has_magic(without_secrets(path)) and not Path(path).exists()
