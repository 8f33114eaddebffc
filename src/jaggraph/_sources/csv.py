"""The reader of a CSV file. pyarrow splits it into cells, and a column's type comes from all of them."""

import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from threading import Event
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaggraph._disk import tables
from jaggraph._errors import DataError
from jaggraph._recipe.fingerprint import digest, fingerprint
from jaggraph._sources.csv_types import NUMBER, Evidence, Spelling, has_decimal_commas
from jaggraph._sources.file import File
from jaggraph._sources.reader import Batches, FileReader
from jaggraph._sources.row_groups import Rows, rechunked
from jaggraph._sources.schema import Leaf, shared_schema

CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
BLOCK_BYTES = 1 << 20
_HEADER_BYTES = 1 << 18
_TO_READ = ("skip_rows", "skip_rows_after_names", "column_names", "block_size")
_TO_PARSE = ("delimiter", "quote_char", "escape_char")


class CsvReader(FileReader):
    """The file is one row group. It is read once to find its length and types, which are kept on disk."""

    def __init__(self, file: File, wanted: Collection[str] | None, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        super().__init__(file, wanted)
        self.identity = self.identity and f"{self.identity}:{digest(options.items())}"

    def _describe(self, wanted: frozenset[str] | None) -> None:
        file = self.file
        key = file.version and fingerprint(["csv", file.place, file.stamp, self._fingerprint, self._options])
        found = tables.remembered(key, self._survey)
        self._options, self._header = found["options"], found["header"]
        self._spelling = Spelling.of(self._options)
        types = {name: pa.type_for_alias(kind) for name, kind in found["types"].items()}
        self.schema = shared_schema(pa.schema(types), None, found["unreadable"])
        self.rows = np.array([found["rows"]])
        self.values = {leaf.index: self.rows for leaf in self.schema.under(wanted)}

    def _read(
        self, group: int, leaves: Collection[Leaf], rows: Rows, stop: Event | None, hold: bool
    ) -> Batches:
        parsed = (
            pa.record_batch(
                {leaf.name: self._spelling.parsed(block[leaf.name], leaf.type) for leaf in leaves}
            )
            for block in self._blocks()
        )
        yield from rechunked(parsed, rows)

    def _survey(self) -> dict[str, Any]:
        self._read_header()
        self._check_quotes()
        spelling, given = Spelling.of(self._options), self._options.get("column_types", {})
        # A column with no name is a spreadsheet's margin or the row numbers that pandas writes.
        names = [name.strip() for name in self._header if name.strip()]
        if twice := [name for name in set(names) if names.count(name) > 1]:
            raise DataError(f'{self.name} has several columns named "{twice[0]}". Give each its own name.')
        # pandas calls the columns that it was given no names for 0, 1, 2 and so on.
        if all(re.match(NUMBER, name) for name in names) and names != [*map(str, range(len(names)))]:
            raise DataError(
                f"{self.name} begins with numbers. Add a first line that names its columns, or set the csv "
                "option column_names."
            )
        columns, rows = {name: Evidence(spelling, given.get(name)) for name in names}, 0
        for block in self._blocks():
            rows += len(block[self._header[0].strip()])
            for name, evidence in columns.items():
                evidence.add(block[name])
        unreadable = {name: reason for name, each in columns.items() if (reason := each.objection())}
        types = {name: str(each.type()) for name, each in columns.items() if name not in unreadable}
        return {"options": self._options, "header": self._header} | {
            "rows": rows,
            "types": types,
            "unreadable": unreadable,
        }

    def _read_header(self) -> None:
        """Finds the columns' names, and the options that were not given."""
        with self._opened() as stream:
            lines = stream.read(_HEADER_BYTES).removeprefix(BOM_UTF8).splitlines()
            skipped, options = self._options.get("skip_rows", 0), self._options
            # Excel may name the delimiter in a line of its own.
            while lines[skipped:] and (mark := re.fullmatch(rb'\s*(?:"?sep=(.)"?)?', lines[skipped])):
                options, skipped = ({"delimiter": mark[1].decode()} if mark[1] else {}) | options, skipped + 1
            header = b"".join(lines[skipped : skipped + 1])
            delimiter = options.get("delimiter") or max(",;\t|", key=header.decode().count)
            point = "," if has_decimal_commas(lines[skipped:], delimiter) else "."
            self._options = (
                {"decimal_point": point} | options | {"delimiter": delimiter, "skip_rows": skipped}
            )
            parse = csv.ParseOptions(**self._chosen(_TO_PARSE))
            self._header = (
                options.get("column_names") or csv.read_csv(_owned(header + b"\n"), None, parse).column_names
            )

    def _blocks(self) -> Iterator[dict[str, Any]]:
        """The trimmed text of each column, less the rows of empty cells that spreadsheets save."""
        read = csv.ReadOptions(**{"use_threads": False, "block_size": BLOCK_BYTES} | self._chosen(_TO_READ))
        parse = csv.ParseOptions(
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            **self._chosen(_TO_PARSE),
        )
        as_text = csv.ConvertOptions(column_types=dict.fromkeys(self._header, pa.string()))
        with self._opened() as stream, csv.open_csv(stream, read, parse, as_text) as batches:
            for batch in batches:
                cells = [pc.utf8_trim_whitespace(column) for column in batch.columns]
                if not (
                    filled := np.any([pc.binary_length(each).to_numpy() for each in cells], axis=0)
                ).all():
                    cells = [each.filter(filled) for each in cells]
                yield {name.strip(): text for name, text in zip(self._header, cells, strict=True)}

    def _check_quotes(self) -> None:
        """Refuses a quoted cell that is not closed. pyarrow would take the next lines for its text."""
        if not (quote := self._options.get("quote_char", '"')):
            return
        q, ends = re.escape(quote), rf"{re.escape(self._options['delimiter'])}\r\n"
        escape = re.escape(self._options.get("escape_char") or "")
        inner = rf"[^{q}{escape}]*(?:(?:{q}{q}{f'|{escape}.' * bool(escape)})[^{q}{escape}]*)*"
        # Text without quotes; a quote that does not begin its cell, as in 5"; or a whole quoted cell.
        sound = re.compile(rf"(?s)(?:[^{q}]+|(?<=[^{ends}]){q}|{q}{inner}{q}[ \t]*(?=[{ends}]))*".encode())
        size = self._options.get("block_size", BLOCK_BYTES)
        with self._opened() as stream:
            first, skipped = stream.read(size).removeprefix(BOM_UTF8), self._options["skip_rows"]
            # `text` begins with the last byte that was checked.
            text, line = b"\n" + b"".join(first.splitlines(keepends=True)[skipped:]), 1 + skipped
            newline = b"\n" if b"\n" in text[1:] else b"\r"
            while True:
                block = stream.read(size)
                text += block or b"\n"
                end = next(sound.finditer(text, 1)).end()
                text, line = text[end - 1 :], line + text.count(newline, 1, end)
                # pyarrow cannot read a cell that is longer than two blocks.
                if not block or len(text) > 2 * size:
                    break
        if text[1:]:
            raise DataError(
                f"line {line} of {self.name} opens a quote that does not close at the end of a cell. Close "
                'it; or if it is part of the text, put the cell in quotes and double it, as in """5 inch".'
            )

    def _chosen(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name in names}

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """The file's text, decompressed if its name says so. A remote file is fetched whole: see `_owned`."""
        file = self.file
        try:
            # Arrow may still be reading ahead when the caller stops, so Arrow closes the stream.
            stream = pa.input_stream(
                file.path if file.local else _owned(file.head(file.size)),
                CODECS.get(file.name.lower().rpartition(".")[2]),
            )
            yield pa.transcoding_input_stream(stream, self._options.get("encoding", "utf8"), "utf8")
        except (OSError, UnicodeError, pa.ArrowException) as error:
            raise DataError(
                f"cannot read {file.name}: {file.scrub(str(error)).rstrip('.')}. A CSV file must be whole, "
                "in UTF-8, with a header in its first line and equally many values in every line. For other "
                "files, set the csv option encoding, skip_rows or delimiter."
            ) from None


def _owned(data: bytes) -> Any:
    """A copy in Arrow's memory. A reader thread that frees a Python object at exit aborts the process."""
    sink = pa.BufferOutputStream()
    sink.write(data)
    return sink.getvalue()
