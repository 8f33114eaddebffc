"""The type of a CSV column, from all of its cells in all of a source's files.

pyarrow's own choice looks at the first block only, rounds large ids, drops the zeros of `007`, and takes
numbers with one typo for text.

Throughout, `cells` is an Arrow array of text as the file has it, and `normalized` is the same after
`CellSyntax.normalize_numbers`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaggraph._errors import with_csv_options
from jaggraph._expressions.times import DATE, UTC, ZONE, iso_times

NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# What spreadsheets make of a number: 1,5 or 1 234 or (12) or 12- or 12%. A date such as 04.03.2020 is none.
_FORMATTED_NUMBER = (
    r"^[-+(\x{2212}]?"  # a sign, or an opening bracket
    r"\d+((,\d\d)*[.,'\x{a0}\x{202f} ]\d{3})*"  # digits, perhaps in groups
    r"([.,]\d+)?"  # a fraction
    r"([eE][-+]?\d+)?"  # an exponent
    r"[-)%]?$"
)
_WITH_COMMA = r"^-?\d+,\d+([eE][-+]?\d+)?$"
_WITH_POINT = r"^-?\d*\.\d+([eE][-+]?\d+)?$"
_MAY_BE_THOUSANDS = r"^-?[1-9]\d{0,2}[.,]\d{3}$"  # as 1.200 and 1,200 may
_EXACT_DIGITS = 15  # A float64 holds every integer with this many digits.
_LONG_INTEGER = r"^-?\d{16,19}(\.0*)?$"

# The names of Arrow types, in order of preference.
_INTEGER_TYPES = ("int64", "uint64")
_NUMBER_TYPES = (*_INTEGER_TYPES, "double", "bool")
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_TRIAL_CELLS = 8


class CellSyntax(NamedTuple):
    """How a file writes its numbers, times and nulls.

    Attributes:
        null_numbers: The cells that are null in a column of numbers or times, as an Arrow array.
        null_texts: The cells that are null in a column of text. "NA" is one only if the user says so.
        time_formats: For `strptime`.
    """

    decimal_point: str
    thousands: str | None
    null_numbers: Any
    null_texts: Any
    time_formats: list[str]

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        given_nulls = ["", *map(str, options.get("null_values", ()))]
        null_numbers = given_nulls if "null_values" in options else csv.ConvertOptions().null_values
        return cls(
            decimal_point=options.get("decimal_point", "."),
            thousands=options.get("thousands"),
            null_numbers=pa.array(null_numbers),
            null_texts=pa.array(given_nulls),
            time_formats=options.get("timestamp_parsers", []),
        )

    def normalize_numbers(self, cells: Any) -> Any:
        """Rewrites numbers as pyarrow reads them: with German marks, `+1.234,5` becomes `1234.5`."""
        if self.thousands:
            mark = rf"\x{{{ord(self.thousands):x}}}"  # by its code point, which needs no escaping
            is_grouped = _matches(cells, rf"^[-+]?\d{{1,3}}({mark}\d{{3}})+($|\D)")
            cells = pc.if_else(is_grouped, pc.replace_substring(cells, self.thousands, ""), cells)
        if self.decimal_point != ".":
            # A point that is left must not pass for the decimal point, so it is made to spoil its number.
            cells = pc.replace_substring(cells, ".", "'")
            cells = pc.replace_substring(cells, self.decimal_point, ".")
        return pc.ascii_ltrim(cells, "+")

    def parse_times(self, cells: Any) -> Any:
        """Each cell as a time in UTC, by the first of the formats that fits it, or else by ISO 8601."""
        times = pa.nulls(len(cells), UTC)
        for time_format in self.time_formats:
            by_this_format = pc.strptime(cells, time_format, "s", error_is_null=True).cast(UTC)
            times = pc.coalesce(times, by_this_format)
        unparsed = pc.if_else(times.is_null(), cells, None)
        return pc.coalesce(times, iso_times(unparsed))

    def parse(self, cells: Any, arrow_type: Any) -> Any:
        """The cells as an array of that type. Raises `pa.ArrowInvalid` if one does not fit."""
        if arrow_type == pa.null():
            return pa.nulls(len(cells))
        is_text = arrow_type in _TEXT_TYPES
        is_null = pc.is_in(cells, self.null_texts if is_text else self.null_numbers)
        if is_null.true_count:
            cells = pc.if_else(is_null, None, cells)

        if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
            return self.parse_times(cells).cast(arrow_type)
        if is_text or pa.types.is_temporal(arrow_type):
            return cells.cast(arrow_type)

        normalized = self.normalize_numbers(cells)
        # pandas writes "7.0" for an integer column that once held a NaN.
        if pa.types.is_integer(arrow_type) and pc.match_substring(normalized, ".").true_count:
            normalized = pc.replace_substring_regex(normalized, r"\.0*$", "")
        return normalized.cast(arrow_type)


@dataclass
class TypeEvidence:
    """What the cells of a column have shown so far, less those that are null.

    The survey of a file is kept on disk as JSON, with these fields under these names.

    Attributes:
        cells: How many cells there are.
        fitting: The types of numbers and booleans that hold every cell, in order of preference.
        numeric: How many cells look like a number, however it is written.
        is_whole: Every cell is an integer.
        is_padded: Some integer has a leading zero.
        is_time: Every cell is a date or a time.
        is_date: Every cell is an ISO date.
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

    # Gathering the evidence, a block of cells at a time

    def add_typed(self, cells: Any, syntax: CellSyntax, type_name: str) -> None:
        """Takes in cells of a column whose type is given, by a name such as "int32"."""
        try:
            syntax.parse(cells, pa.type_for_alias(type_name))
        except pa.ArrowInvalid as error:
            if not self.misspelt:
                self.misspelt = str(error)
        if pa.types.is_floating(pa.type_for_alias(type_name)):
            self._note_decimal_marks(syntax.normalize_numbers(cells), all_are_plain=self.misspelt is None)

    def add_untyped(self, cells: Any, syntax: CellSyntax, is_key: bool) -> None:
        """Takes in cells of a column whose type is not given. A key is for grouping or joining rows."""
        is_null = pc.is_in(cells, syntax.null_numbers)
        cells = cells.filter(pc.invert(is_null))
        if len(cells) == 0:
            return
        normalized = syntax.normalize_numbers(cells)
        self.cells += len(cells)

        self._note_integers(normalized)
        self._narrow_fitting_types(normalized)
        self._count_numbers(cells, normalized)
        all_are_plain = "double" in self.fitting
        if not self.is_whole and self._is_mostly_numbers:
            self._note_decimal_marks(normalized, all_are_plain)
        if self.rounded is None:
            self.rounded = _first_rounded_integer(normalized)
        self._note_times(cells, syntax)
        if is_key and all_are_plain and not self.is_whole:
            self._note_fractions(normalized)

    def _note_integers(self, normalized: Any) -> None:
        if self.is_whole:
            is_integer = pc.ascii_is_decimal(pc.ascii_ltrim(normalized, "-"))
            self.is_whole = is_integer.false_count == 0
        if self.is_whole and not self.is_padded:
            self.is_padded = _any_matches(normalized, r"^0\d")

    def _narrow_fitting_types(self, normalized: Any) -> None:
        still_fitting = []
        for type_name in self.fitting:
            if type_name in _INTEGER_TYPES and not self.is_whole:
                continue
            if _can_convert(normalized, partial(pc.cast, target_type=type_name)):
                still_fitting.append(type_name)
        self.fitting = still_fitting

    def _count_numbers(self, cells: Any, normalized: Any) -> None:
        if "double" in self.fitting:
            self.numeric += len(cells)
            return
        is_plain_number = _matches(normalized, NUMBER)
        is_formatted_number = _matches(cells, _FORMATTED_NUMBER)
        self.numeric += pc.or_(is_plain_number, is_formatted_number).true_count
        if not self.misspelt:
            self.misspelt = _first_where(cells, pc.invert(is_plain_number))

    def _note_decimal_marks(self, normalized: Any, all_are_plain: bool) -> None:
        """`all_are_plain` says that pyarrow reads every cell as a number, so that none has a comma."""
        if not all_are_plain and "," not in self.decimal_marks:
            with_comma = normalized.filter(_matches(normalized, _WITH_COMMA))
            if not _all_match(with_comma, _MAY_BE_THOUSANDS):
                self.decimal_marks += ","
        if "." not in self.decimal_marks:
            with_point = normalized.filter(_matches(normalized, _WITH_POINT))
            may_be_thousands = _matches(with_point, _MAY_BE_THOUSANDS)
            if not self.doubtful:
                self.doubtful = _first_where(with_point, may_be_thousands)
            if may_be_thousands.false_count:
                self.decimal_marks += "."

    def _note_times(self, cells: Any, syntax: CellSyntax) -> None:
        self.is_time = self.is_time and _can_convert(cells, syntax.parse_times)
        if self.is_time:
            self.is_date = self.is_date and _all_match(cells, DATE)
            self.has_zone = self.has_zone or _any_matches(cells, ZONE)

    def _note_fractions(self, normalized: Any) -> None:
        fractions = pc.replace_substring_regex(normalized, r"^[^.]*\.?", "")  # what follows the point
        digit_counts = pc.binary_length(fractions).unique().to_pylist()
        self.decimals = sorted({*self.decimals, *digit_counts})
        self.ends_in_zero = self.ends_in_zero or _any_matches(fractions, r"[1-9]0+$")

    def plus(self, other: "TypeEvidence") -> "TypeEvidence":
        """What two files show together, as far as it decides the type."""
        return TypeEvidence(
            cells=self.cells + other.cells,
            fitting=[type_name for type_name in self.fitting if type_name in other.fitting],
            numeric=self.numeric + other.numeric,
            is_whole=self.is_whole and other.is_whole,
            is_padded=self.is_padded or other.is_padded,
            is_time=self.is_time and other.is_time,
            is_date=self.is_date and other.is_date,
            has_zone=self.has_zone or other.has_zone,
            decimals=sorted({*self.decimals, *other.decimals}),
            ends_in_zero=self.ends_in_zero or other.ends_in_zero,
        )

    # Judging it

    @property
    def _is_mostly_numbers(self) -> bool:
        return self.numeric > self.cells / 2

    def inferred_type(self) -> Any:
        """The Arrow type that holds every cell and loses nothing."""
        if self.cells == 0:
            return pa.null()
        if self.is_whole:
            integer_types = [type_name for type_name in self.fitting if type_name in _INTEGER_TYPES]
            # "007" is a name, and may be the key of a later table.
            if self.is_padded or not integer_types:
                return pa.string()
            return pa.type_for_alias(integer_types[0])
        if self.ends_in_zero and len(self.decimals) > 1:
            return pa.string()  # As numbers, the keys 1.1 and 1.10 would be one.
        if self.fitting:
            return pa.type_for_alias(self.fitting[0])
        if self.is_time and self.is_date:
            return pa.date32()
        if self.is_time:
            return UTC if self.has_zone else pa.timestamp("ns")
        return pa.string()

    def objection(self, in_all_files: "TypeEvidence", beside_commas: bool) -> str | None:
        """Why one file's column cannot be read, if any type would be a guess.

        `beside_commas` says that other numbers of the file have decimal commas.
        """
        is_float = in_all_files.inferred_type() == pa.float64()
        if is_float and self.rounded:
            return (
                f"it has decimal points, and as a float the id {self.rounded} would be rounded. Write all "
                "its values as integers"
            )
        if is_float and beside_commas and self.doubtful and "." not in self.decimal_marks:
            return (
                f"other numbers have decimal commas, so the point in {self.doubtful!r} may separate "
                f"thousands. If it does, write {with_csv_options(thousands='.')}. Otherwise set decimal_point"
            )
        only_text_fits = not in_all_files.fitting and not in_all_files.is_time
        if only_text_fits and in_all_files._is_mostly_numbers and self.misspelt:
            return (
                f"it holds numbers, but {self.misspelt!r} is not one. Correct it, or set an option in "
                "Source(..., csv={...}): decimal_point or thousands for such marks, null_values for a "
                "missing value, skip_rows or skip_rows_after_names for a title or units, or column_types to "
                "read it as text"
            )
        return None


def _first_rounded_integer(normalized: Any) -> str | None:
    """The first cell that is an integer which a float64 cannot hold, such as 9007199254740993."""
    long_cells = normalized.filter(pc.greater(pc.binary_length(normalized), _EXACT_DIGITS))
    long_integers: list[str] = long_cells.filter(_matches(long_cells, _LONG_INTEGER)).to_pylist()
    for integer in long_integers:
        if Decimal(integer) != float(integer):
            return integer
    return None


def _can_convert(cells: Any, convert: Callable[[Any], Any]) -> bool:
    try:
        # A conversion that fails is slow, so a few cells are tried first.
        convert(cells[:_TRIAL_CELLS])
        convert(cells)
    except pa.ArrowInvalid:
        return False
    return True


def _matches(cells: Any, pattern: str) -> Any:
    """For each cell, whether the regular expression is found in it."""
    return pc.match_substring_regex(cells, pattern)


def _any_matches(cells: Any, pattern: str) -> bool:
    return bool(_matches(cells, pattern).true_count > 0)


def _all_match(cells: Any, pattern: str) -> bool:
    return bool(_matches(cells, pattern).false_count == 0)


def _first_where(cells: Any, mask: Any) -> str | None:
    if mask.true_count == 0:
        return None
    index = pc.index(mask, True).as_py()
    return str(cells[index].as_py())
