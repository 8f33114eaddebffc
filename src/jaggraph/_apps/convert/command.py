"""Write Parquet, ROOT, Arrow, HDF5, XYZ or CSV files as Parquet with one event per row."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from jaggraph._apps.arguments import counted
from jaggraph._apps.convert.opening import MAIN, ConvertOpener
from jaggraph._apps.convert.outputs import output_paths, publish, scratch_folder
from jaggraph._apps.convert.row_groups import write_events
from jaggraph._apps.source import add_source_flags, source_of
from jaggraph._dataset.reader import TextOptions
from jaggraph._errors import DataError
from jaggraph._files.finding import find_files
from jaggraph._formats.opening import filter_of
from jaggraph._formats.whole_columns import stored_tables
from jaggraph._settings.source import paths_of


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
    add_source_flags(parser)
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
    source = source_of(args.sources, args)
    file_filter = filter_of(source)
    files_by_source = [find_files([text], MAIN, None, file_filter) for text in args.sources]
    table_files = []
    for join in source.join.values():
        for url in paths_of(join.files, with_tables=True):
            table_files += find_files([url], "--join", None, file_filter._replace(tables=()))
    outputs = output_paths(files_by_source, args.output, table_files)

    with scratch_folder(Path(args.output), outputs, args.overwrite) as scratch:
        dataset = ConvertOpener(source, args, scratch).events(MAIN, source, None, TextOptions())
        staged = [scratch / f".{number}.tmp" for number in range(len(outputs))]
        with tqdm(desc="Converting", total=int(dataset.first[-1]), unit="event", unit_scale=True) as bar:
            for file, (reader, path) in enumerate(zip(dataset.readers, staged, strict=True)):
                bar.set_postfix_str(f"file {file + 1:,} of {len(staged):,}", refresh=False)
                try:
                    write_events(
                        _with_progress(stored_tables(dataset, file, source), bar), path, args.row_group_size
                    )
                except pa.ArrowException as error:
                    cause = " ".join(str(error).split()).rstrip(".")
                    raise DataError(
                        f"cannot convert {reader.name}: {cause}. Store that column in another type, or leave "
                        "it out."
                    ) from None
        publish(staged, outputs, args.overwrite)
    events = counted(int(dataset.first[-1]), "event")
    print(f"Wrote {events} in {counted(len(outputs), 'file')} to {args.output}")


def _with_progress(tables: Iterator[Any], bar: Any) -> Iterator[Any]:
    """The same tables. Each moves the progress bar once it has been taken."""
    for table in tables:
        yield table
        bar.update(len(table))
