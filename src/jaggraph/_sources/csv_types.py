"""The type of a CSV column, from all of its cells.

pyarrow's own choice looks at the first block only, rounds large ids, drops the zeros of `007`, and takes
numbers with one typo for text.
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# What spreadsheets make of a number: 1,5 or 1 234 or (12) or 12- or 12%. A date such as 04.03.2020 is none.
_FORMATTED = r"^[-+(\x{2212}]?\d+((,\d\d)*[.,'\x{a0}\x{202f} ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?[-)%]?$"
_KINDS = (pa.int64(), pa.uint64(), pa.float64(), pa.bool_())


def has_decimal_commas(lines: Sequence[bytes], delimiter: str) -> bool:
    """Whether some cell is a number with a comma that cannot separate thousands, and none has a point."""

    def has(number: str) -> bool:
        mark = re.escape(delimiter)
        return bool(re.search(rf'(?m)(^|{mark})[ "]*[-+]?{number}[ "]*({mark}|$)'.encode(), text))

    text = b"\n".join(lines[:-1] if len(lines) > 100 else lines)  # The last may be cut short.
    comma = r"(?![1-9]\d{0,2},\d{3}(?![\deE]))\d+,\d+([eE][-+]?\d+)?"
    return delimiter != "," and has(comma) and not has(r"\d+\.\d+")


class Spelling(NamedTuple):
    """How a file writes its values."""

    decimal_point: str
    thousands: str | None
    nulls: Any  # the cells that are null among numbers
    null_texts: Any  # and those that are null among text

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        given = ["", *map(str, options.get("null_values", ()))]
        nulls = given if "null_values" in options else csv.ConvertOptions().null_values
        return cls(options["decimal_point"], options.get("thousands"), pa.array(nulls), pa.array(given))

    def plain(self, cells: Any) -> Any:
        """Numbers as pyarrow reads them. A point that is not the decimal point spoils its number."""
        if self.thousands:
            mark = f"\\x{{{ord(self.thousands):x}}}"
            grouped = pc.match_substring_regex(cells, rf"^[-+]?\d{{1,3}}({mark}\d{{3}})+($|\D)")
            cells = pc.if_else(grouped, pc.replace_substring(cells, self.thousands, ""), cells)
        if self.decimal_point != ".":
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "'"), self.decimal_point, ".")
        return pc.ascii_ltrim(cells, "+")

    def parsed(self, cells: Any, kind: Any) -> Any:
        if kind == pa.null():
            return pa.nulls(len(cells))
        is_text = kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
        if (null := pc.is_in(cells, self.null_texts if is_text else self.nulls)).true_count:
            cells = pc.if_else(null, None, cells)
        cells = cells if is_text or pa.types.is_temporal(kind) else self.plain(cells)
        # pandas writes "7.0" for an integer column that once held a NaN.
        if pa.types.is_integer(kind) and pc.match_substring(cells, ".").true_count:
            cells = pc.replace_substring_regex(cells, r"\.0*$", "")
        return cells.cast(kind)


class Evidence:
    """What a column's cells have shown of its type. `given` names the type that it must have."""

    def __init__(self, spelling: Spelling, given: str | None) -> None:
        self._spelling, self._given = spelling, given and pa.type_for_alias(given)
        self._fitting, self._cells = list(_KINDS), 0
        self._whole = True  # every cell is an integer
        self._padded = False  # some integer has a leading zero
        self._numeric = 0  # the cells that look like a number, however it is written
        self._misspelt: str | None = None  # the first cell that is not a plain number
        self._rounded: str | None = None  # the first integer that a float64 cannot hold

    def add(self, cells: Any) -> None:
        if self._given:
            try:
                self._spelling.parsed(cells, self._given)
            except pa.ArrowInvalid as error:
                self._misspelt = self._misspelt or str(error)
            return
        if not len(cells := cells.filter(pc.invert(pc.is_in(cells, self._spelling.nulls)))):
            return
        text = self._spelling.plain(cells)
        self._cells += len(text)
        self._whole = self._whole and not pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")).false_count
        self._padded = self._padded or (self._whole and _matches(text, r"^0\d").true_count > 0)
        kinds = [kind for kind in self._fitting if self._whole or not pa.types.is_integer(kind)]
        self._fitting = [kind for kind in kinds if _fits(text, kind)]
        if pa.float64() in self._fitting:
            self._numeric += len(text)
        else:
            numbers = _matches(text, NUMBER)
            self._numeric += pc.or_(numbers, _matches(cells, _FORMATTED)).true_count
            if self._misspelt is None and numbers.false_count:
                self._misspelt = cells[pc.index(numbers, False).as_py()].as_py()
        if self._rounded is None:
            long = text.filter(pc.greater_equal(pc.binary_length(text), 16))
            ids = long.filter(_matches(long, r"^-?\d{16,19}(\.0*)?$")).to_pylist()
            self._rounded = next((each for each in ids if Decimal(each) != float(each)), None)

    def type(self) -> Any:
        if self._given or not self._cells:
            return self._given or pa.null()
        if not self._whole:
            return [*self._fitting, pa.string()][0]
        # "007" is a name, and may be the key of a later table.
        return [*(k for k in self._fitting if pa.types.is_integer(k) and not self._padded), pa.string()][0]

    def objection(self) -> str | None:
        """Why the column cannot be read, if any type would be a guess."""
        if self._given:
            return self._misspelt and f"it must be {self._given}. {self._misspelt}. Correct it"
        if self.type() == pa.float64() and self._rounded:
            return (
                f"it has decimal points, and as a float the id {self._rounded} would be rounded. Write all "
                "its values as integers"
            )
        if not self._fitting and self._numeric > self._cells / 2 and self._misspelt:
            return (
                f"it holds numbers, but {self._misspelt!r} is not one. Correct it, or set a csv option: "
                "decimal_point or thousands for such marks, null_values for a missing value, "
                "skip_rows or skip_rows_after_names for a title or units, or column_types to read it as text"
            )
        return None


def _fits(text: Any, kind: Any) -> bool:
    try:
        # A cast that fails is slow, so a few cells are tried first.
        text[:8].cast(kind), text.cast(kind)
    except pa.ArrowInvalid:
        return False
    return True


def _matches(text: Any, pattern: str) -> Any:
    return pc.match_substring_regex(text, pattern)
