"""The reader of a CSV file. pyarrow splits it into cells, and a column's type comes from all of them."""

import io
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import reduce
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaggraph._dataset.reader import Batches, FileReader, TextOptions, naming
from jaggraph._dataset.row_groups import Rows
from jaggraph._dataset.schema import Leaf, shared_schema
from jaggraph._errors import DataError
from jaggraph._files import store
from jaggraph._files.formats import CODECS
from jaggraph._files.location import File
from jaggraph._formats.csv_types import NUMBER, Evidence, Spelling
from jaggraph._hashing import digest
from jaggraph._settings.fingerprint import fingerprint

BLOCK_BYTES = 1 << 20
_LONGEST_HEADER = 1 << 24
_OPENING_ROWS = 16
_TO_READ = ("skip_rows", "skip_rows_after_names", "column_names", "block_size")
_TO_PARSE = ("delimiter", "quote_char", "escape_char")


class CsvReader(FileReader):
    """The file is one row group. It is read once for its length and what shows its types, which are kept."""

    guesses_types = True
    advice_on_names = " The first line is read as the header. If it is a title, set the csv option skip_rows."
    advice_on_types = ' For CSV files, set the csv option column_types, as in {"id": "string"}.'

    def __init__(self, file: File, wanted: Collection[str] | None, options: TextOptions) -> None:
        self._given, self._keys, self._texts = dict(options.csv or {}), options.keys, options.texts
        self._types = {**options.key_types, **self._given.get("column_types", {})}
        super().__init__(file, wanted, options)
        self._file_version_id = self.version_id
        self._set_types(self._evidence)

    def _describe(self, wanted: frozenset[str] | None) -> None:
        self._wanted = wanted
        self._load_survey(self._given)
        # Whether its numbers have decimal commas is judged from how they look to a reader of points.
        self._marks = {mark for each in self._evidence.values() for mark in each.decimal_marks}

    @classmethod
    def agree_on_types(cls, readers: Sequence[Self]) -> None:
        any_has_commas = any("," in reader._marks for reader in readers)
        for reader in readers:
            is_undecided = "decimal_point" not in reader._options and reader._options["delimiter"] != ","
            if is_undecided and any_has_commas and "." not in reader._marks:
                with naming(reader.file):
                    reader._load_survey(reader._given | {"decimal_point": ","})
        by_column: dict[str, list[Evidence]] = {}
        for reader in readers:
            for name, evidence in reader._evidence.items():
                by_column.setdefault(name, []).append(evidence)
        in_all_files = {name: reduce(Evidence.plus, own) for name, own in by_column.items()}
        for reader in readers:
            reader._set_types(in_all_files)

    def _set_types(self, in_all_files: dict[str, Evidence]) -> None:
        types, unreadable = {}, {}
        beside_commas = "," in self._marks and "decimal_point" not in self._options
        counts = Counter(name.strip() for name in self._header)
        objection: str | None
        for name, evidence in self._evidence.items():
            if counts[name] > 1:
                kind, objection = None, f'there are several columns named "{name}". Give each its own name'
            elif name in self._types:
                kind = pa.type_for_alias(self._types[name])
                objection = evidence.misspelt and f"it must be {kind}. {evidence.misspelt}. Correct it"
            elif name in self._texts:
                kind, objection = pa.string(), None
            else:
                kind = in_all_files[name].type()
                objection = evidence.objection(in_all_files[name], beside_commas)
            if objection:
                unreadable[name] = objection
            else:
                types[name] = kind
        self.schema = shared_schema(pa.schema(types), None, unreadable)
        self.values = {leaf.index: self.rows for leaf in self.schema.under(self._wanted)}
        self.parsing = digest(sorted(self._options.items()))
        how = digest([self.parsing, *map(str, types.values())])
        self.version_id = self._file_version_id and f"{self._file_version_id}:{how}"

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        spelling = Spelling.of(self._options)
        yield from (
            pa.record_batch({leaf.name: spelling.parsed(block[leaf.name], leaf.type) for leaf in leaves})
            for block in self._blocks()
        )

    def _load_survey(self, options: dict[str, Any]) -> None:
        file, self._options = self.file, options
        settings = [options, self._types, self._keys]
        key = file.version_id and fingerprint(["csv", file.version_id, self._file_content_id, *settings])
        found = store.remembered(key, self._survey)
        self._options, self._header = found["options"], found["header"]
        self._evidence = {name: Evidence(**each) for name, each in found["evidence"].items()}
        self.rows = np.array([found["rows"]])
        self.checksum, self.opening = found["checksum"], found["opening"]

    def _survey(self) -> dict[str, Any]:
        self._read_header()
        self._check_quotes()
        spelling = Spelling.of(self._options)
        columns = {name: Evidence() for name in self._names()}
        rows, opening = 0, list[Any]()
        for block in self._blocks():
            first_rows = (cells[: max(_OPENING_ROWS - rows, 0)].to_pylist() for cells in block.values())
            opening += zip(*first_rows, strict=True)
            rows += len(block[self._header[0].strip()])
            for name, evidence in columns.items():
                if name in self._types:
                    evidence.check(block[name], spelling, self._types[name])
                else:
                    evidence.add(block[name], spelling, is_key=name in self._keys)
        return {
            "options": self._options,
            "header": self._header,
            "rows": rows,
            "evidence": {name: asdict(evidence) for name, evidence in columns.items()},
            "checksum": self.file.checksum(),
            "opening": digest(opening),
        }

    def _names(self) -> list[str]:
        """The header's names. A column with none is a spreadsheet's margin, or pandas' row numbers."""
        names = [name.strip() for name in self._header if name.strip()]
        # pandas writes `,0,1` above its row numbers and the columns that it was given no names for.
        is_from_pandas = self._header == ["", *map(str, range(len(names)))]
        is_named = is_from_pandas or "column_names" in self._options
        if not is_named and all(re.match(NUMBER, name.replace(",", ".")) for name in names):
            raise DataError(
                f"{self.name} begins with numbers. Add a first line that names its columns, or set the csv "
                "option column_names. If that line is a header, also set skip_rows to 1."
            )
        return names

    def _read_header(self) -> None:
        """Finds the columns' names, and the options that were not given."""
        options = dict(self._options)
        with self._opened() as stream:
            # Latin-1 keeps the bytes as they are, and the wrapper finds any kind of line end.
            lines = io.TextIOWrapper(io.BufferedReader(stream), "latin-1", newline="")
            skipped = before = 0
            while header := lines.readline(_LONGEST_HEADER).encode("latin-1"):
                header = header if skipped else header.removeprefix(BOM_UTF8)
                # Excel may name the delimiter in a line of its own.
                mark = re.fullmatch(rb'\s*(?:"?sep=(.)"?\s*)?', header)
                if skipped >= options.get("skip_rows", 0):
                    if not mark:
                        break
                    if mark[1]:
                        options.setdefault("delimiter", mark[1].decode())
                skipped, before = skipped + 1, before + len(header)
            options["skip_rows"] = skipped
            options.setdefault("delimiter", self._delimiter(header.decode()))
            if 4 * (before + len(header)) > BLOCK_BYTES:  # pyarrow wants the header and a row in one block
                options.setdefault("block_size", 4 * (before + len(header)))
            self._options = options
            if "column_names" in options:
                self._header = options["column_names"]
            else:
                read = csv.ReadOptions(use_threads=False, block_size=len(header) + 2)
                parse = csv.ParseOptions(**self._chosen(_TO_PARSE))
                self._header = csv.read_csv(_owned(header.rstrip(b"\r\n") + b"\n"), read, parse).column_names

    def _delimiter(self, header: str) -> str:
        """A tab if the file's suffix says so, and otherwise the mark that is most often outside of quotes."""
        if "\t" in header and re.search(r"\.tsv(\.\w+)?$", self.name.lower()):
            return "\t"
        if quote := self._options.get("quote_char", '"'):
            header = "".join(header.split(quote)[::2])
        return max(",;\t|", key=header.count)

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
                filled = np.any([pc.binary_length(each).to_numpy() for each in cells], axis=0)
                if not filled.all():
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
                f"cannot read {file.name}: {file.source.scrub(str(error)).rstrip('.')}. A CSV file must be "
                f"whole, in UTF-8, with a header in its first line and equally many values in every line. "
                f"For other files, set the csv option encoding, skip_rows or delimiter."
            ) from None


def _owned(data: bytes) -> Any:
    """A copy in Arrow's memory. A reader thread that frees a Python object at exit aborts the process."""
    sink = pa.BufferOutputStream()
    sink.write(data)
    return sink.getvalue()
