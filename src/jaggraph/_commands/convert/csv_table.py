"""Reads a CSV table to join, without changing its keys or ids."""

import re

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaggraph._commands.convert.sources import blaming
from jaggraph._errors import DataError, did_you_mean
from jaggraph._read.files import File

CSV_SUFFIXES = (".csv", ".tsv")
_NULLS = pa.array(csv.ConvertOptions().null_values)
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# What spreadsheets make of a number: 1,5 or 1 234 or (12) or 12- or 12%.
_FORMATTED = r"^[-+(\x{2212}]?\d+([.,'\x{a0}\x{202f} ]\d+)*([eE][-+]?\d+)?[-)%]?$"


def read_csv(file: File, key: str) -> pa.Table:
    """The whole table. The key stays text, as only the events can tell whether "007" is a number."""
    with blaming(file), file.open() as stream:
        data = re.sub(rb"(?m)^ +(?=\r?$)", b"", stream.read())
        header = data.lstrip().partition(b"\n")[0].partition(b"\r")[0].decode("utf-8-sig")
        delimiter = max(",;\t|", key=header.count)
        parse = csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
        names = csv.read_csv(_owned(f"{header}\n".encode()), parse_options=parse).column_names
        if key not in (stripped := [name.strip() for name in names]):
            raise DataError(
                f'no column "{key}" in the first line of {file.name}. {did_you_mean(key, stripped)}'
            )
        as_text = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        table = csv.read_csv(_owned(data), parse_options=parse, convert_options=as_text)
    columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
    # Spreadsheets save rows of empty cells.
    filled = pc.not_equal(pc.binary_join_element_wise(*columns, ""), "")
    result = {}
    # A column with no name is a spreadsheet's margin or the row numbers that pandas writes.
    for name, column in ((n, c.filter(filled)) for n, c in zip(stripped, columns, strict=True) if n):
        if name in result:
            raise DataError(f'{file.name} has several columns named "{name}". Give each its own name.')
        nulls = pc.equal(column, "") if name == key else pc.is_in(column, _NULLS)
        text = pc.if_else(nulls, None, column)
        result[name] = text if name == key else _typed(text, column, name, file)
    return pa.table(result)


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


def _owned(data: bytes) -> pa.Buffer:
    """A copy in Arrow's memory. A reader thread that frees a Python object at exit aborts the process."""
    sink = pa.BufferOutputStream()
    sink.write(data)
    return sink.getvalue()


def _typed(text: pa.ChunkedArray, raw: pa.ChunkedArray, name: str, file: File) -> pa.ChunkedArray:
    """Arrow's own inference would round ids above 2^63, and take numbers with one typo for text."""
    unsigned = pc.replace_substring_regex(text, r"^\+", "")
    whole = pc.all(pc.match_substring_regex(unsigned, r"^-?\d+$")).as_py()
    # "007" is a name, and may be the key of a later table.
    if whole and pc.any(pc.match_substring_regex(text, r"^0\d")).as_py():
        return text
    for kind in (pa.int64(), pa.uint64()) if whole else (pa.float64(), pa.bool_()):
        try:
            return unsigned.cast(kind)
        except pa.ArrowInvalid:
            continue
    numbers = pc.match_substring_regex(text, _NUMBER)
    spelled = pc.match_substring_regex(text, _FORMATTED)
    if not whole and pc.mean(pc.or_(numbers, spelled)).as_py() > 0.5 and not pc.all(numbers).as_py():
        value = text.filter(pc.invert(numbers))[0].as_py()
        raise DataError(
            f'the column "{name}" of {file.name} holds numbers, but {value!r} is not one. Write them like '
            "-1234.5 and leave missing values empty, or give the table as Parquet."
        )
    return pc.if_else(pc.equal(raw, ""), None, raw)
