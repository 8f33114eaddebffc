"""Small operations on Arrow arrays and schemas."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jaggraph._dataset.reader import Reader, Wanted
from jaggraph._dataset.schema import Schema, is_list, is_named, shared_schema
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Path
from jaggraph._offsets import Array, offsets_of

# Arrays and batches


def empty_batch(schema: Any) -> Any:
    """A batch with no rows. pyarrow's own `empty_table` fails on some extension types."""
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)


def lists_of(items: Any, counts: Array, is_null: Any = None) -> Any:
    """Cuts `items` into lists of `counts` items. The mask `is_null` marks the lists that are null."""
    offsets = pa.array(offsets_of(counts), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=is_null)


def list_lengths(lists: Any) -> Array:
    """The number of items in each list. A null list has none."""
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lengths


def with_items(lists: Any, items: Any) -> Any:
    """Lists that have the lengths and the nulls of `lists`, and hold `items`."""
    is_null = lists.is_null() if lists.null_count else None
    return lists_of(items, list_lengths(lists), is_null)


def field_in(array: Any, names: Path) -> Any:
    """The field at the path `names` within some structs. Any lists on the way to it are kept.

    `field_in([[{"pt": 1}, {"pt": 2}], []], ("pt",))` is `[[1, 2], []]`.
    """
    if not names or pa.types.is_null(array.type):
        return array
    if pa.types.is_struct(array.type):
        field = pc.struct_field(array, [array.type.get_field_index(names[0])])
        return field_in(field, names[1:])
    return with_items(array, field_in(array.flatten(), names))


def cast(array: Any, arrow_type: Any) -> Any:
    """`array` in another type. Lists and structs are taken apart here, and pyarrow casts their values.

    pyarrow's own cast cannot do list views. It also gives too few items to lists of the null type, which is
    that of a column with no value.
    """
    if array.type == arrow_type:
        return array
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([cast(chunk, arrow_type) for chunk in array.chunks], arrow_type)
    if isinstance(arrow_type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(arrow_type, cast(array, arrow_type.storage_type))
    if isinstance(array, pa.ExtensionArray):
        return cast(array.storage, arrow_type)
    if pa.types.is_dictionary(arrow_type):
        return cast(array, arrow_type.value_type).dictionary_encode().cast(arrow_type)
    if pa.types.is_dictionary(array.type):
        return cast(array.dictionary, arrow_type).take(array.indices)

    is_null = array.is_null() if array.null_count else None
    if pa.types.is_struct(arrow_type) and pa.types.is_struct(array.type):
        fields = [_field_as(array, field) for field in arrow_type]
        return pa.StructArray.from_arrays(fields, fields=list(arrow_type), mask=is_null)
    size = getattr(array.type, "list_size", None)
    if pa.types.is_fixed_size_list(arrow_type) and size == arrow_type.list_size:
        items = cast(array.values.slice(array.offset * size, len(array) * size), arrow_type.value_type)
        return pa.FixedSizeListArray.from_arrays(items, type=arrow_type, mask=is_null)
    has_lists = hasattr(array, "value_lengths")
    if has_lists and (pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)):
        list_class = pa.ListArray if pa.types.is_list(arrow_type) else pa.LargeListArray
        offsets = offsets_of(list_lengths(array))
        items = cast(array.flatten(), arrow_type.value_type)
        return list_class.from_arrays(offsets, items, type=arrow_type, mask=is_null)
    return array.cast(arrow_type)


def _field_as(structs: Any, field: Any) -> Any:
    """One field of some structs in the type of `field`. If they lack it, it is null."""
    if structs.type.get_field_index(field.name) < 0:
        return pa.nulls(len(structs), field.type)
    return cast(structs.field(field.name), field.type)


def with_types(batch: Any, schema: Any, file: str) -> Any:
    """The columns of `batch` that `schema` has, cast to its types. `file` is for the error."""
    try:
        columns = [cast(batch[field.name], field.type) for field in schema]
        return pa.record_batch(columns, schema=schema)
    except pa.ArrowException as error:
        raise DataError(
            f"a column of {file} does not fit its type in the table's other files: {error}. Store each "
            "column with one type."
        ) from None


# Schemas


def schema_of_fields(fields: list[Any], stored: list[Any], unreadable: dict[str, str]) -> Schema:
    """A `Schema` from Arrow fields: `fields` as they are read, and `stored` as their writer meant them."""
    serialized = pa.schema(stored).serialize().to_pybytes()
    return shared_schema(pa.schema(fields), serialized, unreadable)


def pruned(fields: Iterable[Any], paths: Collection[Path]) -> list[Any]:
    """The fields of a schema or struct, with only the leaves at `paths`."""
    paths_within: dict[str, list[Path]] = {}  # by the name of the field that they lie in
    for path in paths:
        if path:
            paths_within.setdefault(path[0], []).append(path[1:])
    return [
        field.with_type(_pruned_type(field.type, paths_within[field.name]))
        for field in fields
        if field.name in paths_within
    ]


def _pruned_type(arrow_type: Any, paths: list[Path]) -> Any:
    if pa.types.is_struct(arrow_type):
        return pa.struct(pruned(arrow_type, paths))
    if is_list(arrow_type):
        item_type = _pruned_type(arrow_type.value_type, paths)
        if item_type != arrow_type.value_type:
            return pa.large_list(item_type)
    return arrow_type


def unified_schema(readers: Sequence[Reader], wanted: Wanted) -> Schema:
    """A schema that holds the rows of all the files of one table.

    A column in which the files differ too much becomes unreadable. If it is `wanted`, that is an error.
    """
    # Going backwards leaves each distinct schema with the name of the first file that has it.
    file_names = {reader.schema: reader.name for reader in reversed(readers)}
    schemas = list(reversed(file_names))
    if len(schemas) == 1:
        return schemas[0]

    unreadable: dict[str, str] = {}
    for schema in schemas:
        unreadable.update(schema.unreadable)
    all_names = dict.fromkeys(name for schema in schemas for name in schema.actual.names)
    readable_names = [name for name in all_names if name not in unreadable]

    fields = []
    stored = []
    for name in readable_names:
        stored_types = _distinct_stored_types(name, schemas)
        try:
            fields.append(_unified_field(name, schemas, stored_types, file_names))
        except (TypeError, pa.ArrowException) as error:
            unreadable[name] = f"the files of its table differ ({error}). Give them the same columns"
            if is_named(name, wanted):
                raise DataError(
                    f'the column "{name}" of {readers[0].name} cannot be read: {unreadable[name]}.'
                ) from None
            continue
        if len(stored_types) == 1:
            stored.append(pa.field(name, stored_types[0]))
    return schema_of_fields(fields, stored, unreadable)


def _distinct_stored_types(name: str, schemas: Sequence[Schema]) -> list[Any]:
    """The types that writers gave a top-level column. They are told apart by text, as some have no hash."""
    types = [schema.stored_field(name).type for schema in schemas if name in schema.actual.names]
    by_text = {str(arrow_type): arrow_type for arrow_type in types}
    return list(by_text.values())


def _unified_field(
    name: str, schemas: Sequence[Schema], stored_types: list[Any], file_names: Mapping[Schema, str]
) -> Any:
    """A field that holds a top-level column of all `schemas`. Like pyarrow, it raises if there is none."""
    having = [schema for schema in schemas if name in schema.actual.names]
    lacking = [schema for schema in schemas if name not in schema.actual.names]
    if lacking:
        raise TypeError(f"it is in only one of {file_names[having[0]]} and {file_names[lacking[0]]}")

    # Only the writer's type gives the unit of a duration or the shape of a tensor.
    leaves = (leaf for schema in schemas for leaf in schema.leaves if leaf.path[0] == name)
    if len(stored_types) > 1 and any(leaf.tensor or pa.types.is_duration(leaf.type) for leaf in leaves):
        raise TypeError(f"it is {' and '.join(map(str, stored_types))}")

    alone = [pa.schema([schema.actual.field(name)]) for schema in schemas]
    return pa.unify_schemas(alone, promote_options="permissive").field(0)
