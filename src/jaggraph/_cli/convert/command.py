"""Write Parquet, ROOT, Arrow, HDF5 or CSV files as Parquet with one event per row."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from jaggraph._cli.arguments import counted, separated
from jaggraph._cli.convert.csv_table import CSV_SUFFIXES, CsvInput
from jaggraph._cli.convert.grouping import find_events, whole_file
from jaggraph._cli.convert.inputs import Input, blaming, partition_values, row_bar
from jaggraph._cli.convert.joins import Join
from jaggraph._cli.convert.outputs import output_paths, publish, scratch_folder, stem
from jaggraph._cli.convert.pairing import event_name
from jaggraph._cli.convert.row_groups import write_events
from jaggraph._cli.convert.stored import StoredInput
from jaggraph._errors import DataError
from jaggraph._sources.file import File
from jaggraph._sources.files import PARQUET_SUFFIXES, find_files
from jaggraph._sources.formats import format_by_start
from jaggraph._sources.reader import refuse_sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a file, folder, glob or URL")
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
        help="add the columns of a table that has one row per KEY; repeatable",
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
    if not all(text.strip(",") for text in args.group_by):
        raise ValueError("--group-by needs the name of a column.")
    joins = [Join(text) for text in args.join]
    found = [find_files([text], "SOURCE", suffixes=PARQUET_SUFFIXES + CSV_SUFFIXES) for text in args.sources]
    outputs = output_paths(found, args.output, [file for join in joins for file in join.files])
    with scratch_folder(Path(args.output), outputs, args.overwrite) as scratch:
        inputs = _open([file for files in found for file in files], args.tree)
        keys = separated(args.group_by, inputs[0].columns)
        if args.event_per_file:
            patterns = [text for text, files in zip(args.sources, found, strict=True) for _ in files]
            named = [
                (each.file, event_name(each.file, text)) for each, text in zip(inputs, patterns, strict=True)
            ]
            for join in joins:
                join.pair(named)
            for input_ in inputs:
                input_.add_constant("file", pa.scalar(stem(input_.file.relative)))
        _choose_columns(inputs, args.columns, keys, joins)
        refuse_sources("SOURCE", [each.reader for each in inputs if isinstance(each, StoredInput)])
        if args.event_per_file:
            _check_alike(inputs)
        _tell(note for input_ in inputs for note in input_.notes)
        _tell(note for join in joins for note in join.notes())
        staged = [scratch / f".{number}.tmp" for number in range(len(inputs))]
        events = _convert(inputs, staged, keys, args.event_per_file, joins, args.row_group_size, scratch)
        publish(staged, outputs, args.overwrite)
    print(f"Wrote {counted(events, 'event')} in {counted(len(outputs), 'file')} to {args.output}")


def _is_csv(file: File) -> bool:
    return file.name.lower().endswith(CSV_SUFFIXES)


def _open(files: Sequence[File], tree: str | None) -> list[Input]:
    """Reads every file's header, so that a bad file is found before any is converted."""
    if tree is not None:
        roots = {file for file in files if format_by_start(file) == "ROOT"}
        if not roots:
            raise ValueError("--tree is for ROOT files, and no source is one. Leave it out.")
        files = [replace(file, tree=file.tree or tree) if file in roots else file for file in files]
    bar = tqdm(files, desc="Opening", unit="file", delay=1, leave=False)
    pairs = zip(bar, partition_values(files), strict=True)
    return [(CsvInput if _is_csv(file) else StoredInput)(file, partitions) for file, partitions in pairs]


def _choose_columns(
    inputs: Sequence[Input], patterns: list[str] | None, group_keys: Sequence[str], joins: Sequence[Join]
) -> None:
    keys = list(group_keys)
    joined: set[str] = set()
    for join in joins:
        # A key may come from an earlier table, as a run number does from the truth.
        if join.key not in joined or any(join.key in input_.columns for input_ in inputs):
            keys.append(join.key)
        joined.update(join.columns)
    for input_ in tqdm(inputs, desc="Checking columns", unit="file", delay=1, leave=False):
        input_.choose(patterns, keys)
    taken = {name for input_ in inputs for name in input_.columns}
    for join in joins:
        join.avoid(taken)
        taken.update(join.columns.values())


def _check_alike(inputs: Sequence[Input]) -> None:
    """Refuses a mixture of tables, such as a folder of hits and truth, whose files are not all events."""
    for input_ in inputs:
        if odd := set(input_.columns) ^ set(inputs[0].columns):
            raise DataError(
                f'--event-per-file: the column "{min(odd)}" is in only one of {inputs[0].file.name} and '
                f"{input_.file.name}. Name the files of one table, as in '*-hits.csv', and add the other "
                "with --join '*-truth.csv:KEY'; or choose the common columns with --columns."
            )


def _convert(
    inputs: Sequence[Input],
    paths: Sequence[Path],
    keys: Sequence[str],
    event_per_file: bool,
    joins: Sequence[Join],
    row_group_size: int,
    scratch: Path,
) -> int:
    """Writes each input's events to its path, and returns how many there are."""
    grouped = find_events(inputs, keys, scratch) if keys else []
    total = 0
    with row_bar("Converting", inputs) as bar:

        def events(number: int) -> Iterator[pa.Table]:
            input_ = inputs[number]
            if grouped:
                tables = grouped[number].events(bar.update)
            else:
                tables = (
                    whole_file(input_, bar.update) if event_per_file else input_.tables(progress=bar.update)
                )
            for table in tables:
                for join in joins:
                    table = join.extend(table, input_.file.name, scratch)
                yield table

        for number, (input_, path) in enumerate(zip(inputs, paths, strict=True)):
            bar.set_postfix_str(f"file {number + 1:,} of {len(inputs):,}", refresh=False)
            for join in joins:
                join.begin(input_.file)
            with blaming(input_.file, "convert"):
                total += write_events(events(number), path, row_group_size)
    _tell(note for file in grouped for note in file.notes())
    _tell(note for join in joins if [join.key] == keys for note in join.leftovers(total))
    return total


def _tell(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        print(f"Note: {note}", file=sys.stderr)
