"""The key columns of a table, in a form that compares exactly, whatever types the files gave them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._dataset.dataset import Dataset, NoColumn
from jaggraph._dataset.schema import uuid_texts
from jaggraph._errors import DataError
from jaggraph._expressions.times import iso_times
from jaggraph._formats.arrow_arrays import field_in, list_lengths
from jaggraph._formats.derived import arrow_batches
from jaggraph._offsets import Array

_TEXT = pa.large_binary()
# Keys are sorted as items of one size, so every key takes as much memory as the longest.
MOST_KEY_BYTES = 1024

Runs = tuple[Array, Array]  # keys from `sortable`; and the row at which each begins, and then the last ends


class Keys:
    """Some columns of a dataset as one key. With no columns, all rows have the same key.

    Attributes:
        types: For each column, the widest type of its kind.
    """

    def __init__(self, dataset: Dataset, names: Sequence[str]) -> None:
        self.dataset, self.names = dataset, list(names)
        self.paths = [(name,) for name in names]
        try:
            self.leaves = [dataset.common(path) for path in self.paths]
        except NoColumn as error:
            hint = ' An unnamed pandas index is a key by the name "index".' * ("__index_level" in str(error))
            raise DataError(f"{error}{hint}") from None
        self.types = [self._widest(leaf.name, leaf.type) for leaf in self.leaves]
        self._decoders: dict[str, Callable[[Any], Any]] = {}  # for those that another table spells otherwise

    def meet(self, other: "Keys") -> None:
        """Prepares both sides of a join for keys that one stores as text, and the other as UUIDs or times."""
        for place in range(len(self.names)):
            for text, typed in ((self, other), (other, self)):
                if text.leaves[place].type not in (pa.string(), pa.large_string()):
                    continue
                if typed.leaves[place].is_uuid:
                    typed._decoders[typed.names[place]] = uuid_texts
                    text._decoders[text.names[place]] = pc.ascii_lower
                elif pa.types.is_timestamp(typed.types[place]):
                    text._decoders[text.names[place]] = iso_times
                    text.types[place] = typed.types[place]

    def forms(self) -> list[str]:
        """What the keys' values depend on, besides the files."""
        return [*map(str, self.types), *sorted(self._decoders)]

    def refuse_type(self, name: str, kind: Any) -> DataError:
        return DataError(
            f'the key "{name}" in {self.dataset.readers[0].name} has the type {kind}. A key is one number, '
            "string or time per row, or a fixed number of them: choose another column."
        )

    def stored(self, batch: Any, number: int) -> list[Any]:
        """The columns in a batch of row group `number`, with their lists but without structs."""
        leaves = [self.dataset.locate(self.dataset.reader(number), path) for path in self.paths]
        columns = [field_in(batch[leaf.path[0]], leaf.path[1:]) for leaf in leaves if leaf]
        return columns or [pa.array(np.zeros(len(batch), np.int64))]

    def widened(self, columns: Sequence[Any], number: int) -> list[tuple[str, Any]]:
        """Each column's name and plain values. A list in each row, such as (run, event), gives several."""
        file, parts = self.dataset.reader(number).name, []
        for name, column, kind in zip(
            self.names or ["file()"], columns, self.types or [pa.int64()], strict=True
        ):
            own = [column]
            if hasattr(column.type, "value_field"):
                if len(sizes := np.unique(list_lengths(column))) != 1 or not sizes[0]:
                    raise self.refuse_type(name, column.type)
                own = [pc.list_element(column, place) for place in range(sizes[0])]
            try:
                own = [self._plain(name, each, kind) for each in own]
            except pa.ArrowException as error:
                raise DataError(f'the key "{name}" of {file} does not fit its type ({error}).') from None
            longest = max(pc.max(pc.binary_length(each)).as_py() or 0 for each in own) if kind == _TEXT else 0
            if longest > MOST_KEY_BYTES:
                raise DataError(
                    f'the key "{name}" of {file} has a value of {longest:,} bytes, and the limit is '
                    f"{MOST_KEY_BYTES:,}. Use a shorter key, such as a checksum of that text."
                )
            parts += [(name, each) for each in own]
        return parts

    def _plain(self, name: str, keys: Any, kind: Any) -> Any:
        """`keys` in the type `kind`, in which equal keys have equal bytes."""
        keys = keys.storage if isinstance(keys, pa.ExtensionArray) else keys
        if name in self._decoders and not pa.types.is_null(keys.type):
            keys = self._decoders[name](keys)
        keys = keys.cast(kind)
        # Adding zero turns -0.0 into 0.0.
        return pc.add(keys, pa.scalar(0, kind)) if pa.types.is_floating(kind) else keys

    def checked(self, batch: Any, number: int) -> list[Any]:
        """The plain columns of a table that has a key in every row."""
        parts = self.widened(self.stored(batch, number), number)
        for name, part in parts:
            if unknown(part) is not None:
                raise null_key(name, self.dataset.reader(number).name)
        return [part for _, part in parts]

    def runs(self, numbers: Iterable[int]) -> Iterator[Runs]:
        """The runs of consecutive rows with one key in some consecutive row groups, a few at a time."""
        last: list[Any] = []
        keys = starts = None
        for number in numbers:
            row = int(self.dataset.first[number])
            for batch in arrow_batches(self.dataset, number, self.paths):
                columns = self.checked(batch, number)
                if len(own := starts_of(columns, last)):
                    firsts = sortable([column.take(own) for column in columns])
                    if keys is not None and starts is not None:
                        yield keys, np.append(starts, row + own[0])
                    keys, starts = firsts, row + own
                last, row = [column[-1:] for column in columns], row + len(batch)
        if keys is not None and starts is not None:
            yield keys, np.append(starts, row)

    def shown(self, key: Any) -> str:
        """The names, and one value from `sortable`, for a message."""
        names, key = ", ".join(self.names) or "file()", key.item() if hasattr(key, "item") else key
        if not isinstance(key, bytes):
            is_time = self.types and pa.types.is_timestamp(self.types[0])
            return f"{names} {pa.scalar(key, self.types[0]) if is_time else key}" if self.names else names
        text = key[:-1].decode(errors="replace")
        return f"{names} {text!r}" if self.types == [_TEXT] else f"{names} ({text})"

    def _widest(self, name: str, kind: Any) -> Any:
        if pa.types.is_floating(kind):
            return pa.float64() if kind == pa.float64() else pa.float32()
        if pa.types.is_integer(kind) or pa.types.is_decimal(kind) or kind in (pa.bool_(), pa.null()):
            return pa.uint64() if kind == pa.uint64() else pa.int64()
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            return pa.timestamp("us" if pa.types.is_date(kind) else kind.unit)
        if isinstance(kind, pa.UuidType) or "string" in str(kind) or "binary" in str(kind):
            return _TEXT
        raise self.refuse_type(name, kind)


def unknown(keys: Any) -> Any:
    """Which keys are null or NaN; `None` if none is."""
    if not keys.null_count and not pa.types.is_floating(keys.type):
        return None
    return null if (null := pc.is_null(keys, nan_is_null=True)).true_count else None


def null_key(name: str, file: str) -> DataError:
    return DataError(f'the key "{name}" is null or NaN in some rows of {file}. Fill it in, or remove them.')


def starts_of(columns: Sequence[Any], before: Sequence[Any]) -> Array:
    """The rows in which some column differs from the row before. `before` has that of the first, if any."""
    changes = reduce(pc.or_, (pc.not_equal(each[1:], each[:-1]) for each in columns))
    starts: Array = pc.indices_nonzero(changes).to_numpy().astype(np.int64) + 1
    return starts if [each[:1] for each in columns] == list(before) else np.append(0, starts)


def nulled_beyond(keys: Any, to: Any) -> Any:
    """`keys` with nulls for the numbers that the integer type `to` lacks, and that so match no row."""
    is_number = pa.types.is_integer(keys.type) or pa.types.is_floating(keys.type)
    if keys.type == to or not is_number or not pa.types.is_integer(to):
        return keys
    values = keys.fill_null(0).to_numpy()
    limits = np.iinfo(to.to_pandas_dtype())
    fits = (values >= limits.min) & (values <= limits.max) & (values % 1 == 0)
    return pc.if_else(fits, keys, None)


def conformed(keys: Any, to: Any, name: str, file: str, other: str) -> Any:
    """The `keys` of `file` in the type that they have in `other`, if that changes no key's meaning."""
    if keys.type == to or len(keys) == 0:
        return keys if len(keys) else pa.array([], to)
    clash = f'the key "{name}" is {_label(keys.type)} in {file} and {_label(to)} in {other}'
    remedy = "Store it with one type in both."
    if len({(kind == _TEXT, pa.types.is_timestamp(kind)) for kind in (keys.type, to)}) > 1:
        raise DataError(f"{clash}. {remedy}")
    floats = [kind for kind in (keys.type, to) if pa.types.is_floating(kind)]
    # From here on, neighbouring ids share one float.
    if len(floats) == 1 and np.abs(keys.to_numpy()).max() >= 2 ** (53 if floats[0] == pa.float64() else 24):
        raise DataError(f"{clash}, and a float cannot hold ids this large exactly. {remedy}")
    try:
        cast = keys.cast(to)
    except pa.ArrowInvalid as error:
        raise DataError(f"{clash}, and a value does not fit both ({error}). {remedy}") from None
    if not cast.cast(keys.type).equals(keys):
        raise DataError(f"{clash}, and rounding would change it. {remedy}")
    return cast


def combined(columns: Sequence[Any]) -> Any:
    """One column that is equal in two rows only if all `columns` are. Several become text such as `7, 12`."""
    if len(columns) == 1:
        return columns[0]
    texts = [
        pc.replace_substring(pc.replace_substring(each, "%", "%25"), ",", "%2C")
        if each.type == _TEXT
        else each.cast(pa.large_string()).cast(_TEXT)
        for each in columns
    ]
    return pc.binary_join_element_wise(*texts, pa.scalar(b", ", _TEXT))


def sortable(columns: Sequence[Any]) -> Array:
    """The keys as NumPy values that are equal only if the keys are."""
    keys = combined(columns)
    if keys.type != _TEXT:
        return np.asarray(keys.cast(pa.int64()) if pa.types.is_timestamp(keys.type) else keys)
    # NumPy pads with zeros, and would confuse "a" with "a\0". So every key ends with another byte.
    ended = pc.binary_join_element_wise(keys, pa.scalar(b"\1", _TEXT), pa.scalar(b"", _TEXT))
    width = pc.max(pc.binary_length(ended)).as_py() or 1
    padded = pc.ascii_rpad(ended.view(pa.large_string()), width, "\0")
    return np.frombuffer(padded.buffers()[2] or b"", f"S{width}", len(keys))


def distinct_keys(keys: Any) -> tuple[Array, Any]:
    """The distinct keys, as from `sortable`; and the place of each key among them."""
    if keys.type == pa.int64() and len(keys):
        numbers = keys.to_numpy()
        # Ids that lie close together, as those of sensors do, need no hashing.
        if (span := int(numbers.max()) - int(lowest := numbers.min())) < len(keys):
            present = np.zeros(span + 1, bool)
            present[numbers := numbers - lowest] = True
            return np.flatnonzero(present) + lowest, pa.array(
                (present.cumsum(dtype=np.int32) - 1).take(numbers)
            )
    coded = keys.dictionary_encode()
    return sortable([coded.dictionary]), coded.indices


def _label(kind: Any) -> str:
    return "text" if kind == _TEXT else str(kind)
