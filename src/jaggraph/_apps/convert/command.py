"""Write Parquet, ROOT, Arrow, HDF5, XYZ, CSV, NumPy or JSON files as Parquet with one event per row."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from jaggraph import DataError
from jaggraph._apps.arguments import counted
from jaggraph._apps.convert.opening import MAIN, ConvertOpener
from jaggraph._apps.convert.outputs import output_paths, publish, scratch_folder
from jaggraph._apps.convert.row_groups import write_events
from jaggraph._apps.source import add_source_flags, source_of
from jaggraph.core import SourceFiles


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
    files = SourceFiles(MAIN, source_of(args.sources, args))
    files_by_source = [files.event_files([path]) for path in args.sources]
    outputs = output_paths(files_by_source, args.output, files.table_files("--join"))

    with scratch_folder(Path(args.output), outputs, args.overwrite) as scratch:
        opener = ConvertOpener(files, args, scratch)
        dataset = opener.open()
        staged = [scratch / f".{number}.tmp" for number in range(len(outputs))]
        with tqdm(desc="Converting", total=int(dataset.first[-1]), unit="event", unit_scale=True) as bar:
            for file, path in enumerate(staged):
                bar.set_postfix_str(f"file {file + 1:,} of {len(staged):,}", refresh=False)
                tables = _with_progress(opener.tables(dataset, file), bar)
                _convert_file(dataset.readers[file].name, tables, path, args.row_group_size)
        publish(staged, outputs, args.overwrite)
    events = counted(int(dataset.first[-1]), "event")
    print(f"Wrote {events} in {counted(len(outputs), 'file')} to {args.output}")


def _convert_file(name: str, tables: Iterator[Any], path: Path, row_group_size: int) -> None:
    try:
        write_events(tables, path, row_group_size)
    except pa.ArrowException as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise DataError(
            f"cannot convert {name}: {cause}. Store that column in another type, or leave it out."
        ) from None


def _with_progress(tables: Iterator[Any], bar: Any) -> Iterator[Any]:
    """The same tables. Each moves the progress bar once it has been taken."""
    for table in tables:
        yield table
        bar.update(len(table))
