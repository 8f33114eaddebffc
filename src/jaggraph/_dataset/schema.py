"""The leaves of a schema, and when two files' leaves agree."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.struct_names import struct_names
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path

UNFIT = "its type ({}) does not fit in a column"
UNNAMED = ""  # the only column of a file that awkward wrote from a list of records
_NUMBERS = ("bool", "int", "float")
_SAVED_TYPES = {
    "bool": ("bool", pa.bool_()),
    "int64": ("int", pa.int64()),
    "float32": ("float", pa.float32()),
    "float64": ("float", pa.float64()),
    "time": ("time", pa.timestamp("ns")),
    "text": ("text", pa.large_string()),
}


@dataclass(frozen=True)
class Leaf:
    """One column of plain values, under any structs and lists.

    Attributes:
        index: Its number among the file's leaves; -1 for a `key=value` folder or `file()`.
        kind: `bool`, `int`, `float`, `time`, `text`, `null` or `map`.
        shape: A size for each list level, `None` where the type does not fix it.
        type: The Arrow type of the values, as the writer meant it.
        tensor: The `arrow.fixed_shape_tensor` type that its innermost list stands for.
    """

    path: Path
    index: int
    kind: str
    shape: tuple[int | None, ...]
    type: Any = field(hash=False)  # awkward's extension type has no hash
    tensor: Any = None

    @property
    def name(self) -> str:
        return ".".join(self.named_path)

    @property
    def column(self) -> str:
        """The name of the outermost struct, or its own if it lies in none."""
        return self.named_path[0]

    @property
    def named_path(self) -> Path:
        """`path` as users write it, without a column that has no name."""
        return self.path[1:] if self.path[0] == UNNAMED and len(self.path) > 1 else self.path

    @property
    def is_uuid(self) -> bool:
        return isinstance(self.type, pa.UuidType)

    @cached_property
    def dtype(self) -> str:
        """What expressions get it as."""
        if self.kind == "float":
            return "float32" if self.type in (pa.float16(), pa.float32()) else "float64"
        return {"bool": "bool", "text": "text", "null": "float32"}.get(self.kind, "int64")

    @cached_property
    def width(self) -> int:
        """Bytes per value once decoded, at least those of a float32."""
        if pa.types.is_primitive(self.type) and self.kind != "null":
            return int(max(4, self.type.bit_width // 8))
        return 16

    def describe(self) -> str:
        return "".join(f"{'var' if size is None else size} * " for size in self.shape) + str(self.type)

    def within(self, name: str) -> bool:
        """Whether `name` is this leaf or a struct above it."""
        return f"{self.name}.".startswith(f"{name}.")


class Schema:
    """The leaves of the Arrow schema `actual`, refined by `stored`, the schema that the writer meant.

    Attributes:
        unreadable: Why each column that the file has, but that is not in `actual`, cannot be read.
    """

    def __init__(self, actual: Any, stored: Any = None, unreadable: Mapping[str, str] | None = None) -> None:
        self.actual = actual
        self.stored = stored
        self.unreadable = dict(unreadable or {})
        leaves: list[Leaf] = []
        for column in actual:
            leaves += _leaves((column.name,), column.type, _child(stored, column.name), ())
        self.leaves = [replace(leaf, index=index) for index, leaf in enumerate(leaves)]
        self._under: dict[frozenset[str] | None, list[Leaf]] = {None: self.leaves}

    def under(self, names: frozenset[str] | None) -> list[Leaf]:
        """The leaves that are named, or that lie in a named struct. `None` names all."""
        if names not in self._under:
            self._under[names] = [leaf for leaf in self.leaves if any(map(leaf.within, names or ()))]
        return self._under[names]

    def stored_field(self, name: str) -> Any:
        """A top-level column, as the writer meant it."""
        return (self.stored if _child(self.stored, name) is not None else self.actual).field(name)

    def refuse_unreadable(self, name: str, file: str) -> None:
        """Raises if `name` is an unreadable column, a struct above one or a field of one."""
        if name in self.unreadable:
            raise unreadable_error(name, file, self.unreadable[name])
        for column, reason in self.unreadable.items():
            if is_named(column, [name]) and name not in self._by_name:
                raise unreadable_error(column, file, reason)

    @cached_property
    def struct_names(self) -> dict[Path, str]:
        return {} if self.stored is None else struct_names(self.stored)

    @cached_property
    def _by_name(self) -> dict[str, list[Leaf]]:
        named: dict[str, list[Leaf]] = {}
        for leaf in self.leaves:
            for name in {leaf.name, ".".join(leaf.path)}:
                named.setdefault(name, []).append(leaf)
        return named

    def find(self, path: Path) -> list[Leaf]:
        """The leaves that `path` can mean. A null-typed column stands for anything beneath it."""
        name = ".".join(path)
        matches = self._by_name.get(name, [])
        while not matches and "." in name:
            name = name.rpartition(".")[0]
            matches = [leaf for leaf in self._by_name.get(name, []) if leaf.kind == "null"]
        return [leaf for leaf in matches if leaf.path == path] or matches


def shared_schema(
    actual: Any, stored: bytes | None = None, unreadable: Mapping[str, str] | None = None
) -> Schema:
    """One `Schema` object for all the files that have the same columns. `stored` is a serialized schema."""
    return _shared(actual.serialize().to_pybytes(), stored, tuple((unreadable or {}).items()))


@lru_cache(maxsize=16)
def _shared(actual: bytes, stored: bytes | None, unreadable: tuple[tuple[str, str], ...]) -> Schema:
    meant = pa.ipc.read_schema(pa.py_buffer(stored)) if stored else None
    return Schema(pa.ipc.read_schema(pa.py_buffer(actual)), meant, dict(unreadable))


def unreadable_error(column: str, file: str, reason: str) -> DataError:
    return DataError(f'the column "{column}" of {file} cannot be read: {reason}. Use other columns.')


def is_named(column: str, names: Collection[str] | None) -> bool:
    """Whether one of `names` is `column`, a struct above it or a field of it. `None` names all."""
    if names is None:
        return True
    return any(f"{column}.".startswith(f"{name}.") or name.startswith(f"{column}.") for name in names)


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The columns that a pattern names. It is the name of a column or of a struct, or else a glob of those.

    Among `jets.pt`, `jets.eta` and `met`, both `jets` and `j*s` name the first two.
    """
    names = list(names)
    named = [name for name in names if f"{name}.".startswith(f"{pattern}.")]
    if named:
        return named

    def with_structs(name: str) -> Iterator[str]:
        return accumulate(name.split("."), "{}.{}".format)

    return [name for name in names if any(fnmatchcase(prefix, pattern) for prefix in with_structs(name))]


def is_list(kind: Any) -> bool:
    has_list_type = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return has_list_type and not pa.types.is_map(kind)


def agree(a: Leaf, b: Leaf) -> Leaf | None:
    """A leaf that holds the values of both, or `None` if they conflict."""
    if "null" in (a.kind, b.kind):
        typed, untyped = sorted((a, b), key=lambda leaf: (leaf.kind == "null", -len(leaf.shape)))
        return typed if len(untyped.shape) <= len(typed.shape) else None
    if len(a.shape) != len(b.shape):
        return None
    if a.kind in _NUMBERS and b.kind in _NUMBERS:
        widest = max(a, b, key=lambda leaf: _NUMBERS.index(leaf.kind))
        if widest.kind == "float" and not {a.type, b.type} <= {pa.float16(), pa.float32()}:
            widest = replace(widest, type=pa.float64())
    elif a.kind == b.kind and _clock(a.type) == _clock(b.type):
        widest = a
    else:
        return None
    shape = []
    for axis, (size_a, size_b) in enumerate(zip(a.shape, b.shape, strict=True)):
        if size_a == size_b:
            shape.append(size_a)
        elif axis == 0:
            # The outermost list may be of one fixed size in one file and of any other in the next.
            shape.append(None)
        elif None in (size_a, size_b):
            shape.append(size_b if size_a is None else size_a)
        else:
            return None
    return replace(widest, shape=tuple(shape))


def can_hold(wide: Leaf, narrow: Leaf) -> bool:
    """Whether the values of `narrow` can be read as `wide`: booleans as integers, and those as floats."""
    if narrow.kind == "null":
        return True
    if len(narrow.shape) != len(wide.shape):
        return False
    if wide.kind in _NUMBERS and narrow.kind in _NUMBERS:
        return _NUMBERS.index(narrow.kind) <= _NUMBERS.index(wide.kind)
    return narrow.kind == wide.kind


def saved_leaf(name: str, saved: Mapping[str, Any]) -> Leaf:
    """A column of which a checkpoint knows the `dtype` and the `shape`."""
    kind, arrow_type = _SAVED_TYPES[saved["dtype"]]
    return Leaf((name,), -1, kind, tuple(saved["shape"]), arrow_type)


def _clock(kind: Any) -> tuple[bool, bool]:
    """Tells durations, times of day and instants apart, which as integers would look alike."""
    return pa.types.is_duration(kind), pa.types.is_time(kind)


def _child(parent: Any, name: str) -> Any:
    index = parent.get_field_index(name) if isinstance(parent, pa.Schema | pa.StructType) else -1
    return parent.field(index).type if index >= 0 else None


def _leaves(path: Path, actual: Any, stored: Any, shape: tuple[int | None, ...]) -> Iterator[Leaf]:
    """The leaves of the type `actual` at `path`, which lies below lists of that `shape`."""
    if isinstance(stored, pa.FixedShapeTensorType) and is_list(actual):
        sizes = [stored.shape[axis] for axis in stored.permutation or range(len(stored.shape))]
        yield Leaf(path, 0, _kind(actual.value_type), (*shape, *sizes), actual.value_type, stored)
        return
    if isinstance(stored, pa.UuidType):
        yield Leaf(path, 0, "text", shape, stored)
        return
    while isinstance(stored, pa.BaseExtensionType):
        stored = stored.storage_type
    if pa.types.is_struct(actual):
        for child in actual:
            yield from _leaves((*path, child.name), child.type, _child(stored, child.name), shape)
    elif pa.types.is_map(actual):
        for child in (actual.key_field, actual.item_field):
            yield from (
                replace(leaf, kind="map") for leaf in _leaves((*path, child.name), child.type, None, shape)
            )
    elif is_list(actual):
        size = getattr(stored, "list_size", getattr(actual, "list_size", None))
        yield from _leaves(path, actual.value_type, getattr(stored, "value_type", None), (*shape, size))
    else:
        # Parquet has no duration type: only the stored schema tells one from an integer.
        kind = stored if stored is not None and pa.types.is_duration(stored) else actual
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        yield Leaf(path, 0, _kind(kind), shape, kind)


def _kind(kind: Any) -> str:
    if pa.types.is_null(kind):
        return "null"
    if pa.types.is_boolean(kind):
        return "bool"
    if pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0):
        return "int"
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "float"
    return "time" if pa.types.is_temporal(kind) else "text"


_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_DASHES = [8, 12, 16, 20]  # the digits that a dash stands before


def uuid_texts(uuids: Any) -> Any:
    """Arrow UUIDs as text such as `123e4567-e89b-12d3-a456-426614174000`. Nulls stay null."""
    data = np.frombuffer(uuids.buffers()[1] or b"", np.uint8, 16 * len(uuids), 16 * uuids.offset)
    digits = _DIGITS[np.stack([data >> 4, data & 15], axis=1)].reshape(len(uuids), 32)
    letters = np.insert(digits, _DASHES, ord("-"), axis=1)
    null = uuids.is_null().to_numpy(zero_copy_only=False)
    return pa.array(np.ascontiguousarray(letters).view("S36")[:, 0], pa.string(), mask=null)
