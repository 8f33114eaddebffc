"""Write Parquet, ROOT, Arrow, HDF5, XYZ or CSV files as Parquet with one event per row."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from jaggraph._apps.arguments import counted
from jaggraph._apps.convert.opening import MAIN, StoredOpener
from jaggraph._apps.convert.outputs import output_paths, publish, scratch_folder
from jaggraph._apps.convert.row_groups import write_events
from jaggraph._apps.source import add_source_flags, source_of
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import TextOptions, file_readers
from jaggraph._errors import DataError
from jaggraph._expressions.terms import FILE
from jaggraph._files.finding import find_files
from jaggraph._formats.derived import arrow_batches
from jaggraph._formats.opening import filter_of
from jaggraph._formats.pandas_index import UNNAMED
from jaggraph._settings.source import Source, listed, paths_of

# Writers describe their columns under these keys, and their readers trust that over the columns.
_DESCRIPTIONS = (b"pandas", b"huggingface", b"ak:parameters", b"awkward_array_metadata")
# Spark trusts its own copy of the schema, and does without it.
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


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
    search = filter_of(source)
    found = [find_files([text], MAIN, None, search) for text in args.sources]
    paths = [path for join in source.join.values() for path in paths_of(join.files, with_tables=True)]
    tables = [
        file for path in paths for file in find_files([path], "--join", None, search._replace(tables=()))
    ]
    outputs = output_paths(found, args.output, tables)
    with scratch_folder(Path(args.output), outputs, args.overwrite) as scratch:
        dataset = StoredOpener(source, args, scratch).events(MAIN, source, None, TextOptions())
        staged = [scratch / f".{number}.tmp" for number in range(len(outputs))]
        with tqdm(desc="Converting", total=int(dataset.first[-1]), unit="event", unit_scale=True) as bar:
            for file, (reader, path) in enumerate(zip(dataset.readers, staged, strict=True)):
                bar.set_postfix_str(f"file {file + 1:,} of {len(staged):,}", refresh=False)
                try:
                    write_events(_tables(dataset, file, source, bar.update), path, args.row_group_size)
                except pa.ArrowException as error:
                    cause = " ".join(str(error).split()).rstrip(".")
                    raise DataError(
                        f"cannot convert {reader.name}: {cause}. Store that column in another type, or leave "
                        "it out."
                    ) from None
        publish(staged, outputs, args.overwrite)
    events = counted(int(dataset.first[-1]), "event")
    print(f"Wrote {events} in {counted(len(outputs), 'file')} to {args.output}")


def _tables(dataset: Dataset, file: int, source: Source, progress: Callable[[int], object]) -> Iterator[Any]:
    """The events of one file, after a table of none."""
    reader, keys = dataset.readers[file], listed(source.group_by)
    (base,), fields = file_readers([reader]), {each.name: each for each in reader.schema.actual}
    if "index" in keys and "index" not in base.schema.actual.names:
        fields.pop(UNNAMED, None)
    paths = [leaf.path for leaf in reader.schema.leaves if leaf.path[0] in fields]
    constants = {name: name for name in reader.partitions} | ({FILE: "file"} if FILE in keys else {})
    for name, output in constants.items():
        if output not in fields and (leaf := dataset.locate(reader, (name,))):
            fields[name], paths = pa.field(output, leaf.type), [*paths, leaf.path]
    names = (
        sorted(fields, key=lambda name: (name not in keys, name not in constants)) if keys else list(fields)
    )
    stored = base.stored_schema()
    is_changed = keys or source.join or source.define or not set(names) <= set(stored.names)
    stale = (_SPARK_SCHEMA, *(_DESCRIPTIONS if is_changed else ()))
    metadata = {key: value for key, value in (stored.metadata or {}).items() if key not in stale}
    schema = pa.schema([fields[name] for name in names], metadata)
    yield pa.Table.from_batches([], schema)
    for number in dataset.row_groups(file):
        for batch in arrow_batches(dataset, number, paths):
            yield pa.table([batch[name] for name in names], schema=schema)
            progress(len(batch))
