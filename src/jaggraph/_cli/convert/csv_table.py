"""Reads a CSV table a block at a time, without changing its keys or ids."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaggraph._cli.convert.inputs import Input
from jaggraph._errors import DataError
from jaggraph._sources.file import File

_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
CSV_SUFFIXES = tuple(f"{base}{end}" for base in (".csv", ".tsv") for end in ("", *(f".{c}" for c in _CODECS)))
BLOCK_BYTES = 4 << 20
_HEADER_BYTES = 1 << 18
_NULLS = pa.array(csv.ConvertOptions().null_values)
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# What spreadsheets make of a number: 1,5 or 1 234 or (12) or 12- or 12%. A date such as 04.03.2020 is none.
_FORMATTED = r"^[-+(\x{2212}]?\d+((,\d\d)*[.,'\x{a0}\x{202f} ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?[-)%]?$"


class CsvInput(Input):
    """Reads the file to check its quotes, then to find each column's type, and again for its values.

    The column `text_key` stays text, because only the events that it is joined to tell whether "007" is 7.
    """

    def __init__(self, file: File, partitions: dict[str, pa.Scalar], text_key: str | None = None) -> None:
        with _opened(file) as stream:
            start = stream.read(_HEADER_BYTES)
            header = start.lstrip().partition(b"\n")[0].partition(b"\r")[0]
            self._blank_lines = start[: start.index(header)].count(b"\n")
            self._delimiter = max(",;\t|", key=header.decode().count)
            parse = csv.ParseOptions(delimiter=self._delimiter)
            self._header = csv.read_csv(_owned(header + b"\n"), parse_options=parse).column_names
        self._text_key = text_key
        # A column with no name is a spreadsheet's margin or the row numbers that pandas writes.
        names = [name.strip() for name in self._header if name.strip()]
        if twice := [name for name in set(names) if names.count(name) > 1]:
            raise DataError(f'{file.name} has several columns named "{twice[0]}". Give each its own name.')
        # pandas calls the columns that it was given no names for 0, 1, 2 and so on.
        if all(re.match(_NUMBER, name) for name in names) and names != [*map(str, range(len(names)))]:
            raise DataError(f"{file.name} begins with numbers. Add a first line that names its columns.")
        super().__init__(file, partitions, names, None)

    def _empty(self, columns: list[str]) -> pa.Table:
        return pa.schema({name: self._types[name] for name in columns}).empty_table()

    def _read(self, columns: list[str]) -> Iterator[pa.Table]:
        for block in self._blocks():
            yield pa.table({name: _parsed(block[name], self._types[name]) for name in columns})

    @cached_property
    def _types(self) -> dict[str, pa.DataType]:
        _check_quotes(self.file, self._delimiter)
        columns = {
            name: _Evidence() for name in self.stored if name in self.columns or name == self.stored[0]
        }
        for block in self._blocks():
            for name, evidence in columns.items():
                evidence.add(block[name])
        return {
            name: pa.string() if name == self._text_key else evidence.verdict(name, self.file, self.columns)
            for name, evidence in columns.items()
        }

    def _blocks(self) -> Iterator[dict[str, pa.Array]]:
        """The trimmed text of each column, less the rows of empty cells that spreadsheets save."""
        read = csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, skip_rows=self._blank_lines)
        parse = csv.ParseOptions(
            delimiter=self._delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        )
        as_text = csv.ConvertOptions(column_types=dict.fromkeys(self._header, pa.string()))
        with _opened(self.file) as stream, csv.open_csv(stream, read, parse, as_text) as batches:
            for batch in batches:
                cells = [pc.utf8_trim_whitespace(column) for column in batch.columns]
                filled = pc.not_equal(pc.binary_join_element_wise(*cells, ""), "")
                yield {
                    name.strip(): text.filter(filled) for name, text in zip(self._header, cells, strict=True)
                }

    def _absent(self, name: str) -> str:
        return f"{super()._absent(name)} The first line of a CSV file must name its columns."


@dataclass
class _Evidence:
    """What a column's cells have shown of its type.

    Arrow's own inference looks at the first block only, rounds ids above 2^63, and takes numbers with one
    typo for text.
    """

    fitting: list[pa.DataType] = field(
        default_factory=lambda: [pa.int64(), pa.uint64(), pa.float64(), pa.bool_()]
    )
    cells: int = 0
    whole: bool = True  # every cell is an integer
    padded: bool = False  # some integer has a leading zero
    numeric: int = 0  # the cells that look like a number, however it is written
    misspelt: str | None = None  # the first cell that is not a plain number
    rounded: str | None = None  # the first integer that a float64 cannot hold

    def add(self, cells: pa.Array) -> None:
        text = cells.filter(pc.invert(pc.is_in(cells, _NULLS)))
        if not len(text):
            return
        self.cells += len(text)
        self.whole = self.whole and all(
            _matches(part, r"^[-+]?\d+$").false_count == 0 for part in (text[:8], text)
        )
        self.padded = self.padded or (self.whole and _matches(text, r"^0\d").true_count > 0)
        kinds = [kind for kind in self.fitting if self.whole or not pa.types.is_integer(kind)]
        self.fitting = [kind for kind in kinds if _fits(text, kind)]
        if pa.float64() in self.fitting:
            self.numeric += len(text)
        else:
            numbers = _matches(text, _NUMBER)
            self.numeric += pc.or_(numbers, _matches(text, _FORMATTED)).true_count
            if self.misspelt is None and numbers.false_count:
                self.misspelt = text[pc.index(numbers, False).as_py()].as_py()
        if self.rounded is None:
            long = text.filter(pc.greater_equal(pc.binary_length(text), 16))
            ids = long.filter(_matches(long, r"^-?\d{16,19}(\.0*)?$")).to_pylist()
            self.rounded = next((each for each in ids if Decimal(each) != float(each)), None)

    def verdict(self, name: str, file: File, wanted: list[str]) -> pa.DataType:
        if not self.cells:
            return pa.null()
        if self.whole:
            # "007" is a name, and may be the key of a later table.
            integers = [] if self.padded else [kind for kind in self.fitting if pa.types.is_integer(kind)]
            return [*integers, pa.string()][0]
        if pa.float64() in self.fitting and self.rounded and name in wanted:
            raise DataError(
                f'the column "{name}" of {file.name} has decimal points, and as a float the id '
                f"{self.rounded} would be rounded. Write all its values as integers."
            )
        if not self.fitting and self.numeric > self.cells / 2 and self.misspelt and name in wanted:
            raise DataError(
                f'the column "{name}" of {file.name} holds numbers, but {self.misspelt!r} is not one. Write '
                "them like -1234.5 and leave missing values empty, or give the table as Parquet."
            )
        return [*self.fitting, pa.string()][0]


def parse_keys(text: pa.ChunkedArray, to: pa.DataType, name: str, file: str) -> pa.ChunkedArray:
    """CSV keys in the type that the events' keys have."""
    if pa.types.is_integer(to):
        # pandas writes "7.0" for an integer column that once held a NaN.
        text = pc.replace_substring_regex(text, r"^\+?(-?\d+)(\.0*)?$", r"\1")
    try:
        return text.cast(to)
    except pa.ArrowInvalid as error:
        raise DataError(
            f'the key "{name}" is {to} in the events, but not in {file}: {error}. Correct it.'
        ) from None


def _check_quotes(file: File, delimiter: str) -> None:
    """Refuses a quoted cell that is not closed. Arrow would take the next lines for its text."""
    ends = rf"{delimiter}\r\n"
    # Text without quotes; a quote that does not begin its cell, as in 5"; or a whole quoted cell.
    sound = re.compile(rf'(?:[^"]+|(?<=[^{ends}])"|"[^"]*(?:""[^"]*)*"[ \t]*(?=[{ends}]))*'.encode())
    with _opened(file) as stream:
        # `text` begins with the last byte that was checked.
        text, line = b"\n" + stream.read(BLOCK_BYTES).removeprefix(BOM_UTF8), 1
        newline = b"\n" if b"\n" in text[1:] else b"\r"
        while True:
            block = stream.read(BLOCK_BYTES)
            text += block or b"\n"
            end = next(sound.finditer(text, 1)).end()
            text, line = text[end - 1 :], line + text.count(newline, 1, end)
            # Arrow cannot read a cell that is longer than two blocks.
            if not block or len(text) > 2 * BLOCK_BYTES:
                break
    if text[1:]:
        raise DataError(
            f"line {line} of {file.name} opens a quote that does not close at the end of a cell. Close it; "
            'or if it is part of the text, put the cell in quotes and double it, as in """5 inch".'
        )


def _parsed(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Among text only an empty cell is null. Among numbers, so are `NA`, `NaN` and the like."""
    if kind == pa.null():
        return pa.nulls(len(cells))
    if kind == pa.string():
        return pc.if_else(pc.equal(cells, ""), None, cells)
    return pc.ascii_ltrim(pc.if_else(pc.is_in(cells, _NULLS), None, cells), "+").cast(kind)


def _fits(text: pa.Array, kind: pa.DataType) -> bool:
    with suppress(pa.ArrowInvalid):
        # A cast that fails is slow, so a few cells are tried first.
        for part in (text[:8], text):
            pc.ascii_ltrim(part, "+").cast(kind)
        return True
    return False


def _matches(text: pa.Array, pattern: str) -> pa.BooleanArray:
    return pc.match_substring_regex(text, pattern)


@contextmanager
def _opened(file: File) -> Iterator[pa.NativeFile]:
    """The file's bytes, decompressed if its name says so. A remote file is fetched whole: see `_owned`."""
    codec = _CODECS.get(file.name.lower().rpartition(".")[2])
    try:
        # Arrow may still be reading ahead when the caller stops, so Arrow closes the stream.
        yield pa.input_stream(file.path if file.local else _owned(file.head(file.size)), codec)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError(
            f"cannot read {file.name}: {file.scrub(str(error)).rstrip('.')}. A CSV file must be whole, "
            "in UTF-8, with a header in its first line and equally many values in every line."
        ) from None


def _owned(data: bytes) -> pa.Buffer:
    """A copy in Arrow's memory. A reader thread that frees a Python object at exit aborts the process."""
    sink = pa.BufferOutputStream()
    sink.write(data)
    return sink.getvalue()
