"""Opens a file with the reader of its format."""

from collections.abc import Collection

from jaggraph._read.file import File
from jaggraph._read.file_reader import FileReader
from jaggraph._read.parquet import ParquetReader


def open_file(file: File, wanted: Collection[str] | None = None) -> FileReader:
    """Reads the schema and row groups of `file`. `wanted` names the columns to be read; `None` means all."""
    return ParquetReader(file, wanted)
