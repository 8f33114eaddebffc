"""The reader of a CSV file.

`_CsvText` finds the header and has pyarrow split the rows into cells of text. `CsvReader` surveys all those
cells once to choose each column's type, by the rules in `csv_types.py`, and converts them when it reads.
"""

import io
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import reduce
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaggraph._dataset.reader import Batches, FileReader, ReadOptions, Wanted, naming
from jaggraph._dataset.row_groups import Rows
from jaggraph._dataset.schema import Leaf, shared_schema
from jaggraph._errors import DataError, with_csv_options
from jaggraph._files import store
from jaggraph._files.formats import codec_of
from jaggraph._files.location import File
from jaggraph._formats.csv_types import NUMBER, CellSyntax, TypeEvidence
from jaggraph._hashing import digest
from jaggraph._settings.fingerprint import fingerprint

BLOCK_BYTES = 1 << 20  # pyarrow parses this much text at a time
_LONGEST_HEADER_BYTES = 1 << 24
_OPENING_ROWS = 16  # `opening` is a checksum of this many rows
_LIKELY_DELIMITERS = ",;\t|"
# A line with nothing in it; or Excel's line that names the delimiter, such as `sep=;`.
_BLANK_OR_SEP_LINE = re.compile(rb'\s*(?:"?sep=(?P<delimiter>.)"?\s*)?')

# The csv options that go to pyarrow as they are.
_READ_OPTIONS = ("skip_rows", "skip_rows_after_names", "column_names", "block_size")
_PARSE_OPTIONS = ("delimiter", "quote_char", "escape_char")


class _CsvSurvey(TypedDict):
    """What one pass over a file has found. It is kept on disk as JSON."""

    options: dict[str, Any]  # those that were given, and those that the header shows
    header: list[str]
    rows: int
    evidence: dict[str, dict[str, Any]]  # the fields of each column's `TypeEvidence`
    checksum: str
    opening: str


class CsvReader(FileReader):
    """The file is one row group. It is surveyed once, for its length and its columns' types."""

    guesses_types = True
    advice_on_names = (
        f" The first line is read as the header. If it is a title, write {with_csv_options(skip_rows=1)}."
    )

    def advice_on_types(self, column: str) -> str:
        return f" To read it as text in CSV files, write {with_csv_options(column_types={column: 'string'})}."

    def __init__(self, file: File, wanted: Wanted, options: ReadOptions) -> None:
        self._given_options = dict(options.csv or {})
        self._given_types = {**options.key_types, **self._given_options.get("column_types", {})}
        self._key_columns = options.keys
        self._text_columns = options.texts
        super().__init__(file, wanted, options)
        self._file_version_id = self.version_id
        # Until `agree_on_types` is called, the file's own cells decide.
        self._set_types(self._evidence)

    def _describe(self, wanted: frozenset[str] | None) -> None:
        self._wanted = wanted
        self._load_survey(self._given_options)
        # Whether the numbers have decimal commas is judged from this first survey, which expected points.
        self._decimal_marks: set[str] = set()
        for evidence in self._evidence.values():
            self._decimal_marks.update(evidence.decimal_marks)

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        syntax = CellSyntax.from_options(self._text.options)
        for block in self._text.blocks():
            yield pa.record_batch({leaf.name: syntax.parse(block[leaf.name], leaf.type) for leaf in leaves})

    # Choosing the types

    @classmethod
    def agree_on_types(cls, readers: Sequence[Self]) -> None:
        if any("," in reader._decimal_marks for reader in readers):
            for reader in readers:
                reader._assume_decimal_commas()

        by_column: dict[str, list[TypeEvidence]] = {}
        for reader in readers:
            for name, evidence in reader._evidence.items():
                by_column.setdefault(name, []).append(evidence)
        in_all_files = {name: reduce(TypeEvidence.plus, by_file) for name, by_file in by_column.items()}
        for reader in readers:
            reader._set_types(in_all_files)

    def _assume_decimal_commas(self) -> None:
        """Surveys the file again with decimal commas, unless its options or its cells rule those out."""
        options = self._text.options
        if "decimal_point" in options or options["delimiter"] == "," or "." in self._decimal_marks:
            return
        with naming(self.file):
            self._load_survey(self._given_options | {"decimal_point": ","})

    def _set_types(self, in_all_files: dict[str, TypeEvidence]) -> None:
        """Sets the schema and all that depends on it, given each column's evidence from all the files."""
        types = {}
        unreadable = {}
        name_counts = Counter(name.strip() for name in self._text.header)
        for name in self._evidence:
            if name_counts[name] > 1:
                unreadable[name] = f'there are several columns named "{name}". Give each its own name'
                continue
            arrow_type, objection = self._choose_type(name, in_all_files[name])
            if objection:
                unreadable[name] = objection
            else:
                types[name] = arrow_type

        self.schema = shared_schema(pa.schema(types), None, unreadable)
        self.values = {leaf.index: self.rows for leaf in self.schema.under(self._wanted)}
        self.parsing = digest(sorted(self._text.options.items()))
        if self._file_version_id:
            # The same bytes give other values under other options or types.
            interpretation = digest([self.parsing, *map(str, types.values())])
            self.version_id = f"{self._file_version_id}:{interpretation}"

    def _choose_type(self, name: str, in_all_files: TypeEvidence) -> tuple[Any, str | None]:
        """A column's Arrow type; and if this file's cells cannot be read as that, the reason."""
        evidence = self._evidence[name]
        if name in self._given_types:
            given_type = pa.type_for_alias(self._given_types[name])
            if evidence.misspelt:
                return given_type, f"it must be {given_type}. {evidence.misspelt}. Correct it"
            return given_type, None
        if name in self._text_columns:
            return pa.string(), None
        beside_commas = "," in self._decimal_marks and "decimal_point" not in self._text.options
        return in_all_files.inferred_type(), evidence.objection(in_all_files, beside_commas)

    # The survey

    def _load_survey(self, options: dict[str, Any]) -> None:
        """Takes the survey under those options from the store on disk, or else makes it."""
        key = None
        if self.file.version_id:
            settings = [options, self._given_types, self._key_columns]
            key = fingerprint(["csv", self.file.version_id, self._file_content_id, *settings])
        survey = store.remembered(key, lambda: self._survey(options))

        self._text = _CsvText(self.file, survey["options"], survey["header"])
        self._evidence = {name: TypeEvidence(**fields) for name, fields in survey["evidence"].items()}
        self.rows = np.array([survey["rows"]])
        self.checksum = survey["checksum"]
        self.opening = survey["opening"]

    def _survey(self, options: dict[str, Any]) -> _CsvSurvey:
        """Reads the whole file."""
        text = _read_header(self.file, options)
        text.check_quotes()
        syntax = CellSyntax.from_options(text.options)
        columns = {name: TypeEvidence() for name in text.column_names()}
        row_count = 0
        opening_rows: list[tuple[str, ...]] = []
        for block in text.blocks():
            lacking = _OPENING_ROWS - len(opening_rows)
            first_cells = [cells[:lacking].to_pylist() for cells in block.values()]
            opening_rows.extend(zip(*first_cells, strict=True))

            first_column = next(iter(block.values()))
            row_count += len(first_column)
            for name, evidence in columns.items():
                if name in self._given_types:
                    evidence.add_typed(block[name], syntax, self._given_types[name])
                else:
                    evidence.add_untyped(block[name], syntax, is_key=name in self._key_columns)
        return {
            "options": text.options,
            "header": text.header,
            "rows": row_count,
            "evidence": {name: asdict(evidence) for name, evidence in columns.items()},
            "checksum": self.file.checksum(),
            "opening": digest(opening_rows),
        }


class _CsvText(NamedTuple):
    """A CSV file as cells of text, before any column has a type.

    Attributes:
        options: The csv options. `skip_rows` and `delimiter` are always among them.
        header: The name of every column as the file writes it. Names may be blank, or repeat.
    """

    file: File
    options: dict[str, Any]
    header: list[str]

    def column_names(self) -> list[str]:
        """The header's names. A column with none is a spreadsheet's margin, or pandas' row numbers."""
        names = [name.strip() for name in self.header if name.strip()]
        # pandas writes `,0,1` above its row numbers and the columns that it was given no names for.
        is_from_pandas = self.header == ["", *map(str, range(len(names)))]
        may_be_numbers = is_from_pandas or "column_names" in self.options
        if not may_be_numbers and all(re.match(NUMBER, name.replace(",", ".")) for name in names):
            raise DataError(
                f"{self.file.name} begins with numbers. Add a first line that names its columns, or name "
                f"them as in {with_csv_options(column_names=[f'c{n}' for n in range(len(names))])}. If that "
                "line is a header, also set skip_rows to 1."
            )
        return names

    def blocks(self) -> Iterator[dict[str, Any]]:
        """The rows, a block at a time, as an Arrow array of trimmed text for each column's name."""
        defaults = {"use_threads": False, "block_size": BLOCK_BYTES}
        read_options = csv.ReadOptions(**(defaults | _subset(self.options, _READ_OPTIONS)))
        parse_options = csv.ParseOptions(
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            **_subset(self.options, _PARSE_OPTIONS),
        )
        all_as_text = csv.ConvertOptions(column_types=dict.fromkeys(self.header, pa.string()))
        with (
            _open_as_utf8(self.file, self.options) as stream,
            csv.open_csv(stream, read_options, parse_options, all_as_text) as batches,
        ):
            for batch in batches:
                columns = [pc.utf8_trim_whitespace(cells) for cells in batch.columns]
                # Spreadsheets save rows of empty cells, which are no events.
                has_text = np.any([pc.binary_length(cells).to_numpy() for cells in columns], axis=0)
                if not has_text.all():
                    columns = [cells.filter(has_text) for cells in columns]
                yield {name.strip(): cells for name, cells in zip(self.header, columns, strict=True)}

    def check_quotes(self) -> None:
        """Refuses a quoted cell that is not closed. pyarrow would take the next lines for its text."""
        quote = self.options.get("quote_char", '"')
        if not quote:
            return
        well_quoted = _well_quoted_pattern(quote, self.options["delimiter"], self.options.get("escape_char"))
        block_size = self.options.get("block_size", BLOCK_BYTES)
        skipped_lines = self.options["skip_rows"]

        with _open_as_utf8(self.file, self.options) as stream:
            first_lines = stream.read(block_size).removeprefix(BOM_UTF8).splitlines(keepends=True)
            # `pending[1:]` is still to be checked, and begins in line `line_number`. The byte before it is
            # kept because it tells whether a quote that comes next begins a cell.
            pending = b"\n" + b"".join(first_lines[skipped_lines:])
            line_number = 1 + skipped_lines
            newline = b"\n" if b"\n" in pending[1:] else b"\r"
            while True:
                block = stream.read(block_size)
                is_at_end = not block
                pending += b"\n" if is_at_end else block
                checked_end = next(well_quoted.finditer(pending, 1)).end()
                line_number += pending.count(newline, 1, checked_end)
                pending = pending[checked_end - 1 :]
                # pyarrow cannot read a cell that is longer than two blocks.
                if is_at_end or len(pending) > 2 * block_size:
                    break

        if pending[1:]:
            raise DataError(
                f"line {line_number} of {self.file.name} opens a quote that does not close at the end of a "
                "cell. Close it; or if it is part of the text, put the cell in quotes and double it, as in "
                '"""5 inch".'
            )


def _well_quoted_pattern(quote_char: str, delimiter: str, escape_char: str | None) -> re.Pattern[bytes]:
    """Matches text up to the first quoted cell that does not close properly."""
    quote = re.escape(quote_char)
    escape = re.escape(escape_char or "")
    cell_ends = rf"{re.escape(delimiter)}\r\n"

    escaped_character = f"{quote}{quote}"
    if escape:
        escaped_character += f"|{escape}."
    ordinary_characters = f"[^{quote}{escape}]*"
    cell_text = f"{ordinary_characters}(?:(?:{escaped_character}){ordinary_characters})*"

    text_without_quotes = f"[^{quote}]+"
    quote_inside_cell = f"(?<=[^{cell_ends}]){quote}"  # as in 5"
    quoted_cell = rf"{quote}{cell_text}{quote}[ \t]*(?=[{cell_ends}])"
    return re.compile(f"(?:{text_without_quotes}|{quote_inside_cell}|{quoted_cell})*".encode(), re.DOTALL)


# The header


class _HeaderLine(NamedTuple):
    """The line that names the columns; or the first row, if the option `column_names` names them."""

    text: bytes
    lines_before: int
    bytes_before: int
    declared_delimiter: str | None  # by a line above it, such as `sep=;`


def _read_header(file: File, given_options: dict[str, Any]) -> _CsvText:
    """Finds the columns' names, and the options that were not given."""
    options = dict(given_options)
    with _open_as_utf8(file, options) as stream:
        # Latin-1 keeps the bytes as they are, and the wrapper finds any kind of line end.
        lines = io.TextIOWrapper(io.BufferedReader(stream), "latin-1", newline="")
        line = _find_header_line(lines, options)
        if line.declared_delimiter:
            options.setdefault("delimiter", line.declared_delimiter)
        options["skip_rows"] = line.lines_before
        options.setdefault("delimiter", _guess_delimiter(line.text.decode(), file.name, options))

        # pyarrow wants the header and a row in one block.
        ample_block_size = 4 * (line.bytes_before + len(line.text))
        if ample_block_size > BLOCK_BYTES:
            options.setdefault("block_size", ample_block_size)

        if "column_names" in options:
            return _CsvText(file, options, options["column_names"])
        return _CsvText(file, options, _split_header(line.text, options))


def _find_header_line(lines: io.TextIOBase, options: dict[str, Any]) -> _HeaderLine:
    """The first line after `skip_rows` that is neither blank nor Excel's `sep=` line."""
    lines_before = 0
    bytes_before = 0
    declared_delimiter = None
    while text := lines.readline(_LONGEST_HEADER_BYTES).encode("latin-1"):
        if lines_before == 0:
            text = text.removeprefix(BOM_UTF8)
        if lines_before >= options.get("skip_rows", 0):
            match = _BLANK_OR_SEP_LINE.fullmatch(text)
            if match is None:
                break
            if match["delimiter"] and declared_delimiter is None:
                declared_delimiter = match["delimiter"].decode()
        lines_before += 1
        bytes_before += len(text)
    return _HeaderLine(text, lines_before, bytes_before, declared_delimiter)


def _guess_delimiter(header: str, file_name: str, options: dict[str, Any]) -> str:
    """A tab if the file's suffix says so, and otherwise the mark that is most often outside of quotes."""
    if "\t" in header and re.search(r"\.tsv(\.\w+)?$", file_name.lower()):
        return "\t"
    quote = options.get("quote_char", '"')
    if quote:
        outside_quotes = header.split(quote)[::2]
        header = "".join(outside_quotes)
    return max(_LIKELY_DELIMITERS, key=header.count)


def _split_header(line: bytes, options: dict[str, Any]) -> list[str]:
    """The names in a header, as pyarrow splits and unquotes them."""
    header_alone = _in_arrow_memory(line.rstrip(b"\r\n") + b"\n")
    read_options = csv.ReadOptions(use_threads=False, block_size=len(line) + 2)
    parse_options = csv.ParseOptions(**_subset(options, _PARSE_OPTIONS))
    names: list[str] = csv.read_csv(header_alone, read_options, parse_options).column_names
    return names


def _subset(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}


# The bytes


@contextmanager
def _open_as_utf8(file: File, options: dict[str, Any]) -> Iterator[Any]:
    """An Arrow stream of the file's text, decompressed if its name says so.

    A remote file is fetched whole, for the reason that `_in_arrow_memory` gives. A failure to read or parse
    inside the `with` block becomes a `DataError`.
    """
    try:
        path_or_bytes = file.path if file.local else _in_arrow_memory(file.head(file.size))
        # Arrow may still be reading ahead when the caller stops, so it is left to Arrow to close the stream.
        stream = pa.input_stream(path_or_bytes, codec_of(file.name))
        yield pa.transcoding_input_stream(stream, options.get("encoding", "utf8"), "utf8")
    except (OSError, UnicodeError, pa.ArrowException) as error:
        reason = file.source.scrub(str(error)).rstrip(".")
        raise DataError(
            f"cannot read {file.name}: {reason}. A CSV file must be whole, in UTF-8, with a header in its "
            "first line and equally many values in every line. For other files, set encoding, skip_rows or "
            f"delimiter, as in {with_csv_options(encoding='latin1')} or {with_csv_options(skip_rows=1)}."
        ) from None


def _in_arrow_memory(data: bytes) -> Any:
    """A copy that Arrow owns. A reader thread that frees a Python object at exit aborts the process."""
    sink = pa.BufferOutputStream()
    sink.write(data)
    return sink.getvalue()
