"""The type of a CSV column, from all of its cells in all of a source's files.

pyarrow's own choice looks at the first block only, rounds large ids, drops the zeros of `007`, and takes
numbers with one typo for text.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaggraph._expressions.times import DATE, UTC, ZONE, iso_times

NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# What spreadsheets make of a number: 1,5 or 1 234 or (12) or 12- or 12%. A date such as 04.03.2020 is none.
_FORMATTED = r"^[-+(\x{2212}]?\d+((,\d\d)*[.,'\x{a0}\x{202f} ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?[-)%]?$"
_WITH_COMMA = r"^-?\d+,\d+([eE][-+]?\d+)?$"
_MAY_BE_THOUSANDS = r"^-?[1-9]\d{0,2}[.,]\d{3}$"
_NUMBER_TYPES = ("int64", "uint64", "double", "bool")


class Spelling(NamedTuple):
    """How a file writes its values."""

    decimal_point: str
    thousands: str | None
    nulls: Any  # the cells that are null among numbers
    null_texts: Any  # and those that are null among text
    time_formats: list[str]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        given = ["", *map(str, options.get("null_values", ()))]
        nulls = given if "null_values" in options else csv.ConvertOptions().null_values
        point = options.get("decimal_point", ".")
        formats = options.get("timestamp_parsers", [])
        return cls(point, options.get("thousands"), pa.array(nulls), pa.array(given), formats)

    def plain(self, cells: Any) -> Any:
        """Numbers as pyarrow reads them. A point that is not the decimal point spoils its number."""
        if self.thousands:
            mark = f"\\x{{{ord(self.thousands):x}}}"
            grouped = pc.match_substring_regex(cells, rf"^[-+]?\d{{1,3}}({mark}\d{{3}})+($|\D)")
            cells = pc.if_else(grouped, pc.replace_substring(cells, self.thousands, ""), cells)
        if self.decimal_point != ".":
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "'"), self.decimal_point, ".")
        return pc.ascii_ltrim(cells, "+")

    def times(self, cells: Any) -> Any:
        """Each cell as a time in UTC, by the first of the formats that fits it, or else by ISO 8601."""
        times = pa.nulls(len(cells), UTC)
        for time_format in self.time_formats:
            times = pc.coalesce(times, pc.strptime(cells, time_format, "s", error_is_null=True).cast(UTC))
        return pc.coalesce(times, iso_times(pc.if_else(times.is_null(), cells, None)))

    def parsed(self, cells: Any, kind: Any) -> Any:
        if kind == pa.null():
            return pa.nulls(len(cells))
        is_text = kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
        if (null := pc.is_in(cells, self.null_texts if is_text else self.nulls)).true_count:
            cells = pc.if_else(null, None, cells)
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            return self.times(cells).cast(kind)
        cells = cells if is_text or pa.types.is_temporal(kind) else self.plain(cells)
        # pandas writes "7.0" for an integer column that once held a NaN.
        if pa.types.is_integer(kind) and pc.match_substring(cells, ".").true_count:
            cells = pc.replace_substring_regex(cells, r"\.0*$", "")
        return cells.cast(kind)


@dataclass
class Evidence:
    """What the cells of a column have shown, less those that are null. JSON can hold it.

    Attributes:
        fitting: The types of numbers and booleans that hold every cell.
        numeric: How many cells look like a number, however it is written.
        is_whole: Every cell is an integer.
        is_padded: Some integer has a leading zero.
        is_time, is_date: Every cell is a date or time; every cell is an ISO date.
        has_zone: Some time has a time zone.
        decimal_marks: Those of "." and "," that some cell uses where they cannot separate thousands.
        doubtful: A cell such as `1.200`, whose mark may separate thousands.
        misspelt: The first cell that is not a plain number; or if a type was given, why a cell lacks it.
        rounded: The first integer that a float64 cannot hold.
        decimals: In a key, each number of digits that follows a decimal point.
        ends_in_zero: In a key, some fraction ends in a zero that its number does not need, as `1.10` does.
    """

    cells: int = 0
    fitting: list[str] = field(default_factory=lambda: list(_NUMBER_TYPES))
    numeric: int = 0
    is_whole: bool = True
    is_padded: bool = False
    is_time: bool = True
    is_date: bool = True
    has_zone: bool = False
    decimal_marks: str = ""
    doubtful: str | None = None
    misspelt: str | None = None
    rounded: str | None = None
    decimals: list[int] = field(default_factory=list)
    ends_in_zero: bool = False

    def check(self, cells: Any, spelling: Spelling, given: str) -> None:
        """Takes in cells that must have the `given` type."""
        try:
            spelling.parsed(cells, pa.type_for_alias(given))
        except pa.ArrowInvalid as error:
            self.misspelt = self.misspelt or str(error)
        if pa.types.is_floating(pa.type_for_alias(given)):
            self._add_marks(spelling.plain(cells), has_others=self.misspelt is not None)

    def add(self, cells: Any, spelling: Spelling, is_key: bool) -> None:
        """Takes in cells of a column that has no given type."""
        cells = cells.filter(pc.invert(pc.is_in(cells, spelling.nulls)))
        if not len(cells):
            return
        text = spelling.plain(cells)
        self.cells += len(text)
        self.is_whole = self.is_whole and not pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")).false_count
        self.is_padded = self.is_padded or (self.is_whole and _matches(text, r"^0\d").true_count > 0)
        kinds = [kind for kind in self.fitting if self.is_whole or "int" not in kind]
        self.fitting = [kind for kind in kinds if _fits(text, partial(pc.cast, target_type=kind))]
        if "double" in self.fitting:
            self.numeric += len(text)
        else:
            numbers = _matches(text, NUMBER)
            self.numeric += pc.or_(numbers, _matches(cells, _FORMATTED)).true_count
            self.misspelt = self.misspelt or _first(cells, pc.invert(numbers))
        if not self.is_whole and self._is_mostly_numbers:
            self._add_marks(text, has_others="double" not in self.fitting)
        if self.rounded is None:
            long = text.filter(pc.greater_equal(pc.binary_length(text), 16))
            ids = long.filter(_matches(long, r"^-?\d{16,19}(\.0*)?$")).to_pylist()
            self.rounded = next((each for each in ids if Decimal(each) != float(each)), None)
        self._add_times(cells, spelling)
        if is_key and not self.is_whole and "double" in self.fitting:
            fractions = pc.replace_substring_regex(text, r"^[^.]*\.?", "")
            self.decimals = sorted({*self.decimals, *pc.binary_length(fractions).unique().to_pylist()})
            self.ends_in_zero = self.ends_in_zero or _matches(fractions, r"[1-9]0+$").true_count > 0

    def _add_marks(self, text: Any, has_others: bool) -> None:
        """`has_others` says that some cells are not plain numbers, as those with a comma are not."""
        if has_others and "," not in self.decimal_marks:
            with_comma = text.filter(_matches(text, _WITH_COMMA))
            if _matches(with_comma, _MAY_BE_THOUSANDS).false_count:
                self.decimal_marks += ","
        if "." not in self.decimal_marks:
            with_point = text.filter(_matches(text, r"^-?\d*\.\d+([eE][-+]?\d+)?$"))
            may_be_thousands = _matches(with_point, _MAY_BE_THOUSANDS)
            self.doubtful = self.doubtful or _first(with_point, may_be_thousands)
            if may_be_thousands.false_count:
                self.decimal_marks += "."

    def _add_times(self, cells: Any, spelling: Spelling) -> None:
        self.is_time = self.is_time and _fits(cells, spelling.times)
        if self.is_time:
            self.is_date = self.is_date and not _matches(cells, DATE).false_count
            self.has_zone = self.has_zone or _matches(cells, ZONE).true_count > 0

    def plus(self, other: "Evidence") -> "Evidence":
        """What two files show together, as far as it decides the type."""
        return Evidence(
            cells=self.cells + other.cells,
            fitting=[kind for kind in self.fitting if kind in other.fitting],
            numeric=self.numeric + other.numeric,
            is_whole=self.is_whole and other.is_whole,
            is_padded=self.is_padded or other.is_padded,
            is_time=self.is_time and other.is_time,
            is_date=self.is_date and other.is_date,
            has_zone=self.has_zone or other.has_zone,
            decimals=sorted({*self.decimals, *other.decimals}),
            ends_in_zero=self.ends_in_zero or other.ends_in_zero,
        )

    @property
    def _is_mostly_numbers(self) -> bool:
        return self.numeric > self.cells / 2

    def type(self) -> Any:
        if not self.cells:
            return pa.null()
        if self.is_whole:
            integers = [kind for kind in self.fitting if "int" in kind]
            # "007" is a name, and may be the key of a later table.
            return pa.type_for_alias(integers[0]) if integers and not self.is_padded else pa.string()
        if self.ends_in_zero and len(self.decimals) > 1:
            return pa.string()  # As numbers, the keys 1.1 and 1.10 would be one.
        if self.fitting:
            return pa.type_for_alias(self.fitting[0])
        if self.is_time and self.is_date:
            return pa.date32()
        if self.is_time:
            return UTC if self.has_zone else pa.timestamp("ns")
        return pa.string()

    def objection(self, in_all_files: "Evidence", beside_commas: bool) -> str | None:
        """Why one file's column cannot be read, if any type would be a guess.

        `beside_commas` says that other numbers of the file have decimal commas.
        """
        kind = in_all_files.type()
        if kind == pa.float64() and self.rounded:
            return (
                f"it has decimal points, and as a float the id {self.rounded} would be rounded. Write all "
                "its values as integers"
            )
        if kind == pa.float64() and beside_commas and self.doubtful and "." not in self.decimal_marks:
            return (
                f"other numbers have decimal commas, so the point in {self.doubtful!r} may separate "
                "thousands. Set the csv option thousands, or decimal_point"
            )
        is_doubtful_text = not in_all_files.fitting and not in_all_files.is_time
        if is_doubtful_text and in_all_files._is_mostly_numbers and self.misspelt:
            return (
                f"it holds numbers, but {self.misspelt!r} is not one. Correct it, or set a csv option: "
                "decimal_point or thousands for such marks, null_values for a missing value, "
                "skip_rows or skip_rows_after_names for a title or units, or column_types to read it as text"
            )
        return None


def _fits(text: Any, convert: Any) -> bool:
    try:
        # A conversion that fails is slow, so a few cells are tried first.
        convert(text[:8])
        convert(text)
    except pa.ArrowInvalid:
        return False
    return True


def _matches(text: Any, pattern: str) -> Any:
    return pc.match_substring_regex(text, pattern)


def _first(cells: Any, chosen: Any) -> str | None:
    return str(cells[pc.index(chosen, True).as_py()].as_py()) if chosen.true_count else None
