"""Small operations on Arrow arrays and schemas."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._dataset.reader import Reader
from jaggraph._dataset.schema import Schema, is_list, is_named, shared_schema
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path
from jaggraph._offsets import Array, offsets_of


def no_rows(schema: Any) -> Any:
    """An empty batch. pyarrow's own `empty_table` fails on some extension types."""
    return pa.record_batch([pa.nulls(0, each.type) for each in schema], schema=schema)


def lists_of(items: Any, counts: Array, null: Any = None) -> Any:
    return pa.ListArray.from_arrays(pa.array(offsets_of(counts), pa.int32()), items, mask=null)


def list_lengths(lists: Any) -> Array:
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lengths


def like(lists: Any, items: Any) -> Any:
    """Other `items` in the shape of `lists`."""
    return lists_of(items, list_lengths(lists), lists.is_null() if lists.null_count else None)


def field_in(array: Any, names: Path) -> Any:
    """A field of structs, which may lie in lists."""
    if not names or pa.types.is_null(array.type):
        return array
    if pa.types.is_struct(array.type):
        return field_in(pc.struct_field(array, [array.type.get_field_index(names[0])]), names[1:])
    return like(array, field_in(array.flatten(), names))


def pruned(fields: Iterable[Any], paths: Collection[Path]) -> list[Any]:
    """The fields of a schema or struct, with only the leaves at `paths`."""

    def within(kind: Any, below: list[Path]) -> Any:
        if pa.types.is_struct(kind):
            return pa.struct(pruned(kind, below))
        if is_list(kind) and (items := within(kind.value_type, below)) != kind.value_type:
            return pa.large_list(items)
        return kind

    below: dict[str, list[Path]] = {}
    for path in filter(None, paths):
        below.setdefault(path[0], []).append(path[1:])
    return [each.with_type(within(each.type, below[each.name])) for each in fields if each.name in below]


def with_types(batch: Any, schema: Any, file: str) -> Any:
    """The columns of `schema`, in its types."""
    try:
        return pa.record_batch([batch[each.name].cast(each.type) for each in schema], schema=schema)
    except pa.ArrowException as error:
        raise DataError(
            f"a column of {file} does not fit its type in the table's other files: {error}. Store each "
            "column with one type."
        ) from None


def unified(readers: Sequence[Reader], wanted: Collection[str] | None) -> Schema:
    """A schema that holds the rows of all the files. A column in which they differ must not be `wanted`."""
    files = {reader.schema: reader.name for reader in reversed(readers)}
    if len(schemas := list(reversed(files))) == 1:
        return schemas[0]
    fields, stored, unreadable = [], [], {k: v for each in schemas for k, v in each.unreadable.items()}
    for name in dict.fromkeys(n for each in schemas for n in each.actual.names if n not in unreadable):
        having = [each for each in schemas if name in each.actual.names]
        meant = {str(kind := each.stored_field(name).type): kind for each in having}
        try:
            if lacking := [each for each in schemas if each not in having]:
                raise TypeError(f"it is in only one of {files[having[0]]} and {files[lacking[0]]}")
            # Only the writer's type gives the unit of a duration or the shape of a tensor.
            leaves = (leaf for each in schemas for leaf in each.leaves if leaf.path[0] == name)
            if len(meant) > 1 and any(leaf.tensor or pa.types.is_duration(leaf.type) for leaf in leaves):
                raise TypeError(f"it is {' and '.join(meant)}")
            own = [pa.schema([each.actual.field(name)]) for each in schemas]
            fields.append(pa.unify_schemas(own, promote_options="permissive").field(0))
            stored += [pa.field(name, *meant.values())] if len(meant) == 1 else []
        except (TypeError, pa.ArrowException) as error:
            unreadable[name] = f"the files of its table differ ({error}). Give them the same columns"
            if is_named(name, wanted):
                raise DataError(
                    f'the column "{name}" of {readers[0].name} cannot be read: {unreadable[name]}.'
                ) from None
    return schema_of_fields(fields, stored, unreadable)


def schema_of_fields(fields: list[Any], stored: list[Any], unreadable: dict[str, str]) -> Schema:
    return shared_schema(pa.schema(fields), pa.schema(stored).serialize().to_pybytes(), unreadable)
