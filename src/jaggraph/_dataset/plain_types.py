"""Arrow data of any types, read as the plain lists and structs that a `Reader` gives."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa

from jaggraph._dataset.arrow_arrays import cast
from jaggraph._dataset.schema import UNFIT, Leaf, Schema, is_list, shared_schema
from jaggraph._expressions.terms import Path


def plain_schema(stored: Any, unreadable: Mapping[str, str] | None = None) -> Schema:
    """The leaves of an Arrow schema. A column whose type no leaf can have is `unreadable` too."""
    unfit = {
        field.name: UNFIT.format(field.type)
        for field in stored
        if not all(map(_is_supported, nested_types(field.type)))
    }
    readable = pa.schema([field for field in stored if field.name not in unfit], stored.metadata)
    actual = pa.schema([field.with_type(_plain(field.type)).remove_metadata() for field in readable])
    return shared_schema(actual, readable.serialize().to_pybytes(), {**(unreadable or {}), **unfit})


def column_types(schema: Schema, leaves: Collection[Leaf]) -> dict[str, Any]:
    """The top-level columns that hold those leaves, each with the plain type that has no others."""
    paths = {leaf.path[:depth] for leaf in leaves for depth in range(1, len(leaf.path) + 1)}
    return {
        field.name: _pruned(field.type, (field.name,), paths)
        for field in schema.actual
        if (field.name,) in paths
    }


def with_column_types(batch: Any, types: Mapping[str, Any]) -> Any:
    """The columns of a batch that `column_types` has given, in those types."""
    by_name = dict(zip(batch.schema.names, batch.columns, strict=True))
    return pa.RecordBatch.from_pydict({name: cast(by_name[name], kind) for name, kind in types.items()})


def count_values(batch: Any, leaf: Leaf) -> int:
    """How many values a batch of plain lists and structs has in a leaf."""

    def count(array: Any, names: Path) -> int:
        if is_list(array.type):
            return count(array.flatten(), names)
        if pa.types.is_struct(array.type) and names:
            return count(array.field(array.type.names.index(names[0])), names[1:])
        return len(array)

    return count(batch.column(batch.schema.names.index(leaf.path[0])), leaf.path[1:])


def _storage(kind: Any) -> Any:
    while isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    return kind


def nested_types(kind: Any) -> Iterator[Any]:
    """A type and all those inside it, depth first."""
    kind = _storage(kind)
    yield kind
    for number in range(kind.num_fields):
        yield from nested_types(kind.field(number).type)


def _is_leaf(kind: Any) -> bool:
    return not kind.num_fields and not pa.types.is_struct(kind)


def _is_supported(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        values = _storage(kind.value_type)
        return _is_leaf(values) and _is_supported(values)
    # pyarrow has a test for only one of the three interval types.
    return not (
        pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind) or str(kind).endswith("_interval")
    )


def _plain(kind: Any) -> Any:
    """`kind` without extension types, dictionaries and views."""
    kind = _storage(kind)
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain(field.type)).remove_metadata() for field in kind])
    if pa.types.is_map(kind):
        return kind
    if kind.num_fields:
        return _list_like(kind, _plain(kind.value_type))
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def _pruned(kind: Any, path: Path, paths: Collection[Path]) -> Any:
    """The plain type `kind`, with only the struct fields that are among `paths`."""
    if pa.types.is_struct(kind):
        kept = (field for field in kind if (*path, field.name) in paths)
        return pa.struct([(field.name, _pruned(field.type, (*path, field.name), paths)) for field in kept])
    return _list_like(kind, _pruned(kind.value_type, path, paths)) if is_list(kind) else kind


def _list_like(kind: Any, values: Any) -> Any:
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(values, kind.list_size)
    return pa.list_(values) if pa.types.is_list(kind) else pa.large_list(values)
