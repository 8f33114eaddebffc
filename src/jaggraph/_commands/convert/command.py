"""Write ROOT files, tables of hits or Parquet files as Parquet with one event per row."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from jaggraph._commands.convert.csv_table import CSV_SUFFIXES, CsvSource
from jaggraph._commands.convert.grouping import find_events, whole_file
from jaggraph._commands.convert.joins import Join
from jaggraph._commands.convert.outputs import SUFFIXES, output_paths, publish, scratch_folder, stem
from jaggraph._commands.convert.pairing import event_name
from jaggraph._commands.convert.parquet import ParquetSource
from jaggraph._commands.convert.row_groups import write_events
from jaggraph._commands.convert.sources import Source, blaming, partition_values, row_bar
from jaggraph._errors import DataError, needs_extra
from jaggraph._read.files import File, find_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a ROOT, Parquet or CSV file, or a folder, glob or URL")
    add("-o", "--output", required=True, metavar="FOLDER", help="where to write one file per input file")
    add("--tree", metavar="NAME", help='the TTree or RNTuple to read (default: the only one, or "Events")')
    add(
        "--columns",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the columns of the sources to keep, as names or glob patterns (default: all)",
    )
    hits = parser.add_mutually_exclusive_group()
    hits.add_argument(
        "--group-by",
        action="append",
        default=[],
        metavar="KEY[,KEY...]",
        help="the sources have one row per hit, and these columns name the event",
    )
    hits.add_argument(
        "--event-per-file",
        action="store_true",
        help="the sources have one row per hit, and each file is one event; "
        "a joined TABLE that is a glob then has a file for each event",
    )
    add(
        "--join",
        action="append",
        default=[],
        metavar="TABLE:KEY",
        help="add the columns of a Parquet or CSV table that has one row per KEY; repeatable",
    )
    add(
        "--row-group-size",
        type=int,
        default=10_000,
        metavar="EVENTS",
        help="the most events in a row group (default: %(default)s); large events get fewer",
    )
    add("--overwrite", action="store_true", help="replace output files that exist")


def run(args: argparse.Namespace) -> None:
    if args.row_group_size < 1:
        raise ValueError(f"--row-group-size must be at least 1, not {args.row_group_size}.")
    joins = [Join(text) for text in args.join]
    found = [_find(source) for source in args.sources]
    outputs = output_paths(found, args.output, [file for join in joins for file in join.files])
    with scratch_folder(Path(args.output), outputs, args.overwrite) as scratch:
        sources = _open([file for files in found for file in files], args.tree)
        known = sources[0].columns
        keys = [key for text in args.group_by for key in ([text] if text in known else text.split(","))]
        keys = list(dict.fromkeys(keys))
        if args.event_per_file:
            given = zip(args.sources, found, strict=True)
            named = [(file, event_name(file, text)) for text, files in given for file in files]
            for join in joins:
                join.pair(named)
            for source in sources:
                source.add_constant("file", pa.scalar(stem(source.file.path)))
        _choose_columns(sources, args.columns, keys, joins)
        if args.event_per_file:
            _check_alike(sources)
        _tell(note for source in sources for note in source.notes)
        _tell(note for join in joins for note in join.renamings())
        staged = [scratch / f".{number}.tmp" for number in range(len(sources))]
        events = _convert(sources, staged, keys, args.event_per_file, joins, args.row_group_size, scratch)
        publish(staged, outputs, args.overwrite)
    print(f"Wrote {_counted(events, 'event')} in {_counted(len(outputs), 'file')} to {args.output}")


def _find(source: str) -> list[File]:
    """The files of a source. CSV files beside files of another format are taken to be notes on them."""
    files = find_files([source], "SOURCE", suffixes=SUFFIXES)
    return [file for file in files if not file.path.lower().endswith(CSV_SUFFIXES)] or files


def _open(files: Sequence[File], tree: str | None) -> list[Source]:
    """Reads every file's header, so that a bad file is found before any is converted."""
    sources: list[Source] = []
    bar = tqdm(files, desc="Opening", unit="file", delay=1, leave=False)
    for file, partitions in zip(bar, partition_values(files), strict=True):
        with blaming(file):
            is_root = file.head() == b"root"
        if file.path.lower().endswith(CSV_SUFFIXES):
            sources.append(CsvSource(file, partitions))
        elif not is_root:
            sources.append(ParquetSource(file, partitions))
        elif find_spec("uproot") is None:
            raise DataError(needs_extra(f"Reading {file.name}", "root"))
        else:
            from jaggraph._commands.convert.root import RootSource

            sources.append(RootSource(file, partitions, tree))
    if tree is not None and all(isinstance(source, ParquetSource | CsvSource) for source in sources):
        raise ValueError("--tree is for ROOT files, and no source is one. Leave it out.")
    return sources


def _choose_columns(
    sources: Sequence[Source], patterns: list[str] | None, group_keys: Sequence[str], joins: Sequence[Join]
) -> None:
    keys = list(group_keys)
    joined: set[str] = set()
    for join in joins:
        # A key may come from an earlier table, as a run number does from the truth.
        if join.key not in joined or any(join.key in source.columns for source in sources):
            keys.append(join.key)
        joined.update(join.columns)
    for source in tqdm(sources, desc="Checking columns", unit="file", delay=1, leave=False):
        source.choose(patterns, keys)
    taken = {name for source in sources for name in source.columns}
    for join in joins:
        join.avoid(taken)
        taken.update(join.columns.values())


def _check_alike(sources: Sequence[Source]) -> None:
    """Refuses a mixture of tables, such as a folder of hits and truth, whose files are not all events."""
    for source in sources:
        if odd := set(source.columns) ^ set(sources[0].columns):
            raise DataError(
                f'--event-per-file: the column "{min(odd)}" is in only one of {sources[0].file.name} and '
                f"{source.file.name}. Name the files of one table, as in '*-hits.csv', and add the other "
                "with --join '*-truth.csv:KEY'; or choose the common columns with --columns."
            )


def _convert(
    sources: Sequence[Source],
    paths: Sequence[Path],
    keys: Sequence[str],
    event_per_file: bool,
    joins: Sequence[Join],
    row_group_size: int,
    scratch: Path,
) -> int:
    """Writes each source's events to its path, and returns how many there are."""
    grouped = find_events(sources, keys, scratch) if keys else []
    total = 0
    with row_bar("Converting", sources) as bar:

        def events(number: int) -> Iterator[pa.Table]:
            source = sources[number]
            if grouped:
                tables = grouped[number].events(bar.update)
            else:
                tables = (
                    whole_file(source, bar.update) if event_per_file else source.tables(progress=bar.update)
                )
            for table in tables:
                for join in joins:
                    table = join.extend(table, source.file.name, scratch)
                yield table

        for number, (source, path) in enumerate(zip(sources, paths, strict=True)):
            bar.set_postfix_str(f"file {number + 1:,} of {len(sources):,}", refresh=False)
            for join in joins:
                join.begin(source.file)
            with blaming(source.file, "convert", pa.ArrowException):
                total += write_events(events(number), path, row_group_size)
    _tell(note for file in grouped for note in file.notes())
    _tell(note for join in joins if [join.key] == keys for note in join.leftovers(total))
    return total


def _tell(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        print(f"Note: {note}", file=sys.stderr)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
