"""The key columns of a table, in a form that compares exactly, whatever types the files gave them.

A key takes up to four forms on its way from a file to a comparison. For the key `(run, tag)`:

1. **Stored** columns, as the file has them: an int16 `7` and a string `"a"`.
2. **Widened** parts, in the widest type of their kind: an int64 `7` and the bytes `b"a"`.
3. One **combined** Arrow column: `b"7, a"`. A key with one part stays as it is.
4. A **sortable** NumPy array, which `key_index` sorts and searches.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._dataset.arrow_arrays import field_in, list_lengths
from jaggraph._dataset.dataset import Dataset, NoColumn
from jaggraph._dataset.schema import uuid_texts
from jaggraph._errors import DataError
from jaggraph._expressions.terms import FILE
from jaggraph._expressions.times import iso_times
from jaggraph._formats.derived import arrow_batches
from jaggraph._offsets import Array

# Keys are sorted as items of one size, so every key takes as much memory as the longest.
MOST_KEY_BYTES = 1024

_TEXT = pa.large_binary()  # the widest type of strings, bytes and UUIDs
_END_OF_TEXT = b"\1"  # the last byte of a sortable text

# From these on, neighbouring integers share one float.
_FLOAT32_EXACT_BELOW = 2**24
_FLOAT64_EXACT_BELOW = 2**53


class KeyPart(NamedTuple):
    """The widened values of the key column `name`; or of one item of it, if each row holds a list."""

    name: str
    values: Any


class KeyRuns(NamedTuple):
    """Some runs, one after another. A run is a stretch of consecutive rows that have one key.

    If rows 0 to 4 have the keys `7, 7, 7, 9, 9`, then `keys` is `[7, 9]` and `edges` is `[0, 3, 5]`.

    Attributes:
        keys: `[R]`, the sortable key of each run.
        edges: `[R + 1]`, the row of the dataset at which each run begins, and then where the last one ends.
    """

    keys: Array
    edges: Array


class Keys:
    """The columns `names` of a dataset as one key. With no columns, all rows have the same key.

    Attributes:
        paths: For each column, its path.
        leaves: For each column, the type that it has in all of the dataset's files.
        types: For each column, the Arrow type that its values are widened to.
    """

    def __init__(self, dataset: Dataset, names: Sequence[str]) -> None:
        self.dataset = dataset
        self.names = list(names)
        self.paths = [(name,) for name in names]
        try:
            self.leaves = [dataset.common(path) for path in self.paths]
        except NoColumn as error:
            message = str(error)
            if "__index_level" in message:
                message += ' An unnamed pandas index is a key by the name "index".'
            raise DataError(message) from None
        self.types = [self._widest_type(leaf.name, leaf.type) for leaf in self.leaves]
        # By name, for the columns that the other side of a join spells in another way.
        self._decoders: dict[str, Callable[[Any], Any]] = {}

    def _widest_type(self, name: str, stored: Any) -> Any:
        if stored in (pa.float64(), pa.uint64()):
            return stored
        if pa.types.is_floating(stored):
            return pa.float32()
        if pa.types.is_integer(stored) or pa.types.is_decimal(stored) or stored in (pa.bool_(), pa.null()):
            return pa.int64()
        if pa.types.is_date(stored):
            return pa.timestamp("us")
        if pa.types.is_timestamp(stored):
            return pa.timestamp(stored.unit)
        if isinstance(stored, pa.UuidType) or "string" in str(stored) or "binary" in str(stored):
            return _TEXT
        raise self.type_error(name, stored)

    def agree_on_spelling(self, other: "Keys") -> None:
        """Prepares both sides of a join for keys that one stores as text, and the other as UUIDs or times."""
        for column in range(len(self.names)):
            self._spell_text_like(other, column)
            other._spell_text_like(self, column)

    def _spell_text_like(self, other: "Keys", column: int) -> None:
        """If that column is text on this side, makes it comparable to the UUIDs or times of the other."""
        if self.leaves[column].type not in (pa.string(), pa.large_string()):
            return
        if other.leaves[column].is_uuid:
            other._decoders[other.names[column]] = uuid_texts
            self._decoders[self.names[column]] = pc.ascii_lower
        elif pa.types.is_timestamp(other.types[column]):
            self._decoders[self.names[column]] = iso_times
            self.types[column] = other.types[column]

    def conversions(self) -> list[str]:
        """What the widened values depend on besides the files. It goes into the name of a stored index."""
        return [*map(str, self.types), *sorted(self._decoders)]

    # Reading

    def stored(self, batch: Any, number: int) -> list[Any]:
        """The key columns of a batch of row group `number`, taken out of any structs but still in lists."""
        reader = self.dataset.reader(number)
        leaves = [self.dataset.locate(reader, path) for path in self.paths]
        columns = [field_in(batch[leaf.path[0]], leaf.path[1:]) for leaf in leaves if leaf]
        if not columns:
            return [pa.array(np.zeros(len(batch), np.int64))]
        return columns

    def widened(self, columns: Sequence[Any], number: int) -> list[KeyPart]:
        """The parts of the `stored` columns. A list in each row, such as `[run, event]`, gives several."""
        file = self.dataset.reader(number).name
        # With no key columns, `stored` gives one of zeros.
        names = self.names or [FILE]
        types = self.types or [pa.int64()]

        parts = []
        for name, column, wide_type in zip(names, columns, types, strict=True):
            items = self._list_items(name, column)
            try:
                items = [self._widened_values(name, values, wide_type) for values in items]
            except pa.ArrowException as error:
                raise DataError(f'the key "{name}" of {file} does not fit its type ({error}).') from None
            if wide_type == _TEXT:
                _refuse_long_texts(items, name, file)
            parts += [KeyPart(name, values) for values in items]
        return parts

    def _list_items(self, name: str, column: Any) -> list[Any]:
        """For a column of lists of one length, their first items, their second items and so on."""
        if not hasattr(column.type, "value_field"):
            return [column]
        lengths = np.unique(list_lengths(column))
        if len(lengths) != 1 or lengths[0] == 0:
            raise self.type_error(name, column.type)
        return [pc.list_element(column, index) for index in range(lengths[0])]

    def _widened_values(self, name: str, values: Any, wide_type: Any) -> Any:
        """`values` as `wide_type`, in which equal keys have equal bytes."""
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if name in self._decoders and not pa.types.is_null(values.type):
            values = self._decoders[name](values)
        values = values.cast(wide_type)
        if pa.types.is_floating(wide_type):
            # Adding zero turns -0.0 into 0.0.
            values = pc.add(values, pa.scalar(0, wide_type))
        return values

    def non_null_parts(self, batch: Any, number: int) -> list[Any]:
        """The widened values in a batch of row group `number`. A null or NaN among them is an error."""
        parts = self.widened(self.stored(batch, number), number)
        for part in parts:
            if null_mask(part.values) is not None:
                raise null_key_error(part.name, self.dataset.reader(number).name)
        return [part.values for part in parts]

    def runs(self, numbers: Iterable[int]) -> Iterator[KeyRuns]:
        """Yields the runs of some consecutive row groups. Those that begin in one batch come together."""
        last_key: list[Any] = []
        # A run may go on in the next batch, so a batch's runs wait here until a later run begins.
        # Until then, their `edges` lack the end of the last.
        waiting: KeyRuns | None = None
        for number in numbers:
            row = int(self.dataset.first[number])
            for batch in arrow_batches(self.dataset, number, self.paths):
                parts = self.non_null_parts(batch, number)
                starts = run_starts(parts, last_key)
                if len(starts):
                    keys = sortable([part.take(starts) for part in parts])
                    if waiting is not None:
                        yield KeyRuns(waiting.keys, np.append(waiting.edges, row + starts[0]))
                    waiting = KeyRuns(keys, row + starts)
                last_key = [part[-1:] for part in parts]
                row += len(batch)
        if waiting is not None:
            yield KeyRuns(waiting.keys, np.append(waiting.edges, row))

    # Messages

    def shown(self, key: Any) -> str:
        """The columns' names with one sortable key, such as `event 7`, `tag 'a'` or `run, event (1, 7)`."""
        if not self.names:
            return FILE
        names = ", ".join(self.names)
        if hasattr(key, "item"):
            key = key.item()
        if isinstance(key, bytes):
            text = key[: -len(_END_OF_TEXT)].decode(errors="replace")
            return f"{names} {text!r}" if self.types == [_TEXT] else f"{names} ({text})"
        if pa.types.is_timestamp(self.types[0]):
            key = pa.scalar(key, self.types[0])
        return f"{names} {key}"

    def type_error(self, name: str, shown_type: Any) -> DataError:
        """The error for a column whose type cannot be that of a key."""
        return DataError(
            f'the key "{name}" in {self.dataset.readers[0].name} has the type {shown_type}. A key is one '
            "number, string or time per row, or a fixed number of them: choose another column."
        )


def _refuse_long_texts(items: Sequence[Any], name: str, file: str) -> None:
    longest = max(_longest_text(values) for values in items)
    if longest > MOST_KEY_BYTES:
        raise DataError(
            f'the key "{name}" of {file} has a value of {longest:,} bytes, and the limit is '
            f"{MOST_KEY_BYTES:,}. Use a shorter key, such as a checksum of that text."
        )


def _longest_text(texts: Any) -> int:
    """The bytes of the longest text, or 0 if there is none."""
    return pc.max(pc.binary_length(texts)).as_py() or 0


def run_starts(parts: Sequence[Any], key_before: Sequence[Any]) -> Array:
    """The rows of a batch whose key differs from that of the row before.

    `key_before` has the last row of each part in the batch before, and is empty if there was no such batch.
    """
    differs = reduce(pc.or_, (pc.not_equal(part[1:], part[:-1]) for part in parts))
    starts: Array = pc.indices_nonzero(differs).to_numpy().astype(np.int64) + 1
    first_key = [part[:1] for part in parts]
    if first_key == list(key_before):
        return starts
    return np.append(0, starts)


# Null keys


def null_mask(values: Any) -> Any:
    """An Arrow mask of the values that are null or NaN, or `None` if none is."""
    if not values.null_count and not pa.types.is_floating(values.type):
        return None
    is_null = pc.is_null(values, nan_is_null=True)
    return is_null if is_null.true_count else None


def null_key_error(name: str, file: str) -> DataError:
    return DataError(f'the key "{name}" is null or NaN in some rows of {file}. Fill it in, or remove them.')


# Keys that have another type in the joined table


def nulled_unless_held(values: Any, table_type: Any) -> Any:
    """`values`, with nulls for the numbers that an integer `table_type` cannot hold. Those match no row."""
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if values.type == table_type or not is_number or not pa.types.is_integer(table_type):
        return values
    numbers = values.fill_null(0).to_numpy()
    limits = np.iinfo(table_type.to_pandas_dtype())
    fits = (numbers >= limits.min) & (numbers <= limits.max) & (numbers % 1 == 0)
    return pc.if_else(fits, values, None)


def cast_exactly(part: KeyPart, table_type: Any, file: str, table: str) -> Any:
    """The values of a part from `file`, in the type that `table` has. Raises if a key's meaning changes."""
    values = part.values
    if len(values) == 0:
        return pa.array([], table_type)
    if values.type == table_type:
        return values

    clash = (
        f'the key "{part.name}" is {_type_name(values.type)} in {file} '
        f"and {_type_name(table_type)} in {table}"
    )
    remedy = "Store it with one type in both."
    if _kind_of(values.type) != _kind_of(table_type):
        raise DataError(f"{clash}. {remedy}")

    float_types = [side for side in (values.type, table_type) if pa.types.is_floating(side)]
    if len(float_types) == 1:
        exact_below = _FLOAT64_EXACT_BELOW if float_types[0] == pa.float64() else _FLOAT32_EXACT_BELOW
        if np.abs(values.to_numpy()).max() >= exact_below:
            raise DataError(f"{clash}, and a float cannot hold ids this large exactly. {remedy}")

    try:
        cast = values.cast(table_type)
    except pa.ArrowInvalid as error:
        raise DataError(f"{clash}, and a value does not fit both ({error}). {remedy}") from None
    if not cast.cast(values.type).equals(values):
        raise DataError(f"{clash}, and rounding would change it. {remedy}")
    return cast


def _kind_of(wide_type: Any) -> str:
    if wide_type == _TEXT:
        return "text"
    return "time" if pa.types.is_timestamp(wide_type) else "number"


def _type_name(wide_type: Any) -> str:
    return "text" if wide_type == _TEXT else str(wide_type)


# Several parts as one key


def combined(parts: Sequence[Any]) -> Any:
    """One column that is equal in two rows only if all `parts` are. Several become text such as `7, 12`."""
    if len(parts) == 1:
        return parts[0]
    texts = [_text_without_commas(part) for part in parts]
    return pc.binary_join_element_wise(*texts, pa.scalar(b", ", _TEXT))


def _text_without_commas(part: Any) -> Any:
    """Commas separate the parts, so those in a text are escaped as in a URL."""
    if part.type != _TEXT:
        return part.cast(pa.large_string()).cast(_TEXT)
    escaped = pc.replace_substring(part, "%", "%25")
    return pc.replace_substring(escaped, ",", "%2C")


def sortable(parts: Sequence[Any]) -> Array:
    """The keys as NumPy values that are equal only if the keys are: numbers, or bytes of one width."""
    keys = combined(parts)
    if pa.types.is_timestamp(keys.type):
        return np.asarray(keys.cast(pa.int64()))
    if keys.type != _TEXT:
        return np.asarray(keys)

    # NumPy pads with zeros, and would confuse "a" with "a\0". So every key ends with another byte.
    ended = pc.binary_join_element_wise(keys, pa.scalar(_END_OF_TEXT, _TEXT), pa.scalar(b"", _TEXT))
    width = max(_longest_text(ended), 1)
    padded = pc.ascii_rpad(ended.view(pa.large_string()), width, "\0")
    _validity, _offsets, characters = padded.buffers()
    return np.frombuffer(characters or b"", f"S{width}", len(keys))


def distinct_keys(keys: Any) -> tuple[Array, Any]:
    """The distinct values of some `combined` keys, made sortable; and for each key, its index among those.

    `[9, 7, 9]` gives `[7, 9]` and the Arrow array `[1, 0, 1]`. The distinct keys come in no set order.
    """
    if keys.type == pa.int64() and len(keys):
        numbers = keys.to_numpy()
        lowest = numbers.min()
        span = int(numbers.max()) - int(lowest)
        # Ids that lie close together, as those of sensors do, need no hashing.
        if span < len(keys):
            slots = numbers - lowest
            is_present = np.zeros(span + 1, bool)
            is_present[slots] = True
            index_of_slot = is_present.cumsum(dtype=np.int32) - 1
            return np.flatnonzero(is_present) + lowest, pa.array(index_of_slot.take(slots))
    encoded = keys.dictionary_encode()
    return sortable([encoded.dictionary]), encoded.indices
