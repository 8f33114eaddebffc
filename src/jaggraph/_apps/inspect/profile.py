"""The sampled values of one column, as NumPy arrays, and the figures that describe them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# A separator counts only after a letter or a digit, so that `_private_x` is of the family `_private`.
_SEPARATOR = re.compile(r"(?<=[^\W_])[_./]")

ListShape = tuple[int | None, ...]  # a size for each level of lists, or `None` where the size is not fixed


@dataclass(frozen=True)
class MaskedItems:
    """A flat array that has a zero in place of each null. `is_null` marks those, or is `None` if none is."""

    data: NDArray[Any]
    is_null: NDArray[Any] | None = None

    @property
    def null_count(self) -> int:
        return 0 if self.is_null is None else int(np.count_nonzero(self.is_null))

    def without_nulls(self) -> NDArray[Any]:
        if self.is_null is None:
            return self.data
        present: NDArray[Any] = self.data[~self.is_null]
        return present


@dataclass(eq=False)
class ColumnProfile:
    """One column of some events. Two profiles are equal only if they are the same object.

    The events `[[1.5, None], None, [2.0]]` have one array of `list_lengths`, `[2, null, 1]`, and the `flat`
    values `[1.5, null, 2.0]`. A column that was not read has neither lengths nor values.

    Attributes:
        path: The names of the structs above the column, and then its own.
        kind: `bool`, `int`, `float`, `time`, `text`, `null` or `map`.
        arrow_type: The name of the Arrow type of the values.
        declared_shape: The shape that the column's type has, whatever the values are.
        is_stored: False for a column that comes from a file's path, such as a `key=value` folder.
        problem: Why a data module cannot read the column, if it cannot.
        list_lengths: The lengths of the lists at each level, outermost first.
        flat: The values of all the events, end to end.
    """

    name: str
    path: tuple[str, ...]
    kind: str
    arrow_type: str
    declared_shape: ListShape
    is_stored: bool
    problem: str | None = None
    list_lengths: Sequence[MaskedItems] = ()
    flat: MaskedItems = field(default_factory=lambda: MaskedItems(np.zeros(0)))

    @property
    def family(self) -> str:
        """The struct that the column is in, or else its name up to a separator: `Jet` for `Jet_pt`."""
        if struct := ".".join(self.path[:-1]):
            return struct
        return _SEPARATOR.split(self.name, maxsplit=1)[0]

    @property
    def sizes(self) -> NDArray[Any] | None:
        """The length of each event's list, 0 for a null list. It is `None` if no lists were read."""
        return self.list_lengths[0].data if self.list_lengths else None

    @cached_property
    def shape(self) -> ListShape:
        """The size of each level of lists, or `None` where it varies or was never seen."""
        if self.sizes is None:
            return self.declared_shape

        # A single event, or lists that are all empty, cannot show that the length is fixed.
        shape = [self.declared_shape[0]]
        if len(self.sizes) > 1 and self.sizes.min() == self.sizes.max() and self.sizes[0] > 0:
            shape = [int(self.sizes[0])]
        for lengths in self.list_lengths[1:]:
            distinct_lengths = np.unique(lengths.without_nulls()).tolist()
            shape.append(distinct_lengths[0] if len(distinct_lengths) == 1 else None)
        return tuple(shape)

    @property
    def is_list(self) -> bool:
        return len(self.shape) > 0

    @property
    def is_nested_list(self) -> bool:
        return len(self.shape) > 1

    @property
    def values(self) -> NDArray[Any]:
        """All values, with a zero in place of each null."""
        return self.flat.data

    @cached_property
    def is_valid(self) -> NDArray[Any]:
        """A mask of the `values` that are neither null nor, as float32, NaN or infinite."""
        is_valid: NDArray[Any] = np.ones(len(self.values), bool)
        if self.kind == "float":
            is_valid = np.abs(self.values) <= _FLOAT32_MAX
        if self.flat.is_null is not None:
            is_valid &= ~self.flat.is_null
        return is_valid

    @cached_property
    def valid_values(self) -> NDArray[Any]:
        return self.values if self.is_valid.all() else self.values[self.is_valid]

    @cached_property
    def distinct_values(self) -> NDArray[Any]:
        """The valid values, once each and sorted."""
        return np.unique(self.valid_values)

    @cached_property
    def bounds(self) -> tuple[Any, Any] | None:
        """The least and the greatest valid number, as Python's own numbers. Text has no bounds."""
        values = self.valid_values
        if self.kind == "text" or len(values) == 0:
            return None
        least, greatest = values[[values.argmin(), values.argmax()]].tolist()
        return least, greatest

    @property
    def is_flag(self) -> bool:
        """Whether the column has both 0 and 1, and no other value."""
        return self.bounds == (0, 1) and len(self.distinct_values) == 2

    @property
    def null_list_count(self) -> int:
        """The number of events whose list is null."""
        return self.list_lengths[0].null_count if self.list_lengths else 0

    @property
    def null_count(self) -> int:
        """The number of null values and of null inner lists."""
        null_inner_lists = sum(lengths.null_count for lengths in self.list_lengths[1:])
        return null_inner_lists + self.flat.null_count

    @property
    def not_finite_count(self) -> int:
        """The number of values that are NaN or infinite as float32."""
        return len(self.values) - len(self.valid_values) - self.flat.null_count

    @property
    def has_missing_values(self) -> bool:
        """Whether the column has a null, NaN or infinity that could reach a tensor."""
        return self.null_count > 0 or self.not_finite_count > 0


def count_changes(values: NDArray[Any]) -> int:
    """Counts the values that differ from the one before them: `[7, 7, 3, 7]` has 2."""
    return int((values[1:] != values[:-1]).sum())
