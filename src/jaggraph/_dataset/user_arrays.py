"""Stored rows as the awkward array that a user expects, for `transform` and `events()`.

It is what `ak.from_parquet` gives: structs stay structs, with their names and so their behaviours, and lists
keep their fixed sizes. But a level is optional only if it has a null, and decimals are plain numbers.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa

from jaggraph._dataset.columns import decimals, tensors
from jaggraph._dataset.memory import chosen_columns
from jaggraph._dataset.schema import UNNAMED, Leaf, Schema, is_list, uuid_texts
from jaggraph._dataset.table_reader import TableReader
from jaggraph._expressions.buffers import Values, array_of, records, with_nulls
from jaggraph._expressions.lists import grouped
from jaggraph._expressions.terms import Path
from jaggraph._settings.tables import as_events


def user_array(stored: Any, leaves: Collection[Leaf], schema: Schema | None = None) -> ak.Array:
    """Those leaves of an Arrow batch or of awkward events. The file's `schema` names its structs."""
    if isinstance(stored, ak.Array):
        columns = chosen_columns(stored, [leaf.path for leaf in leaves])
        layouts = {name: ak.transform(_usual_form, column).layout for name, column in columns.items()}
        name = stored.layout.purelist_parameter("__record__")
        behavior = stored.behavior
    else:
        names = {} if schema is None else schema.struct_names
        tops = dict.fromkeys(leaf.path[0] for leaf in leaves)
        layouts = {top: _from_arrow(stored[top], (top,), 0, leaves, names).layout for top in tops}
        name = names.get(())
        behavior = None
        if UNNAMED in layouts and layouts[UNNAMED].fields:
            zipped = layouts.pop(UNNAMED)
            layouts |= {field: zipped[field] for field in zipped.fields}
            name = names.get((UNNAMED,))
    layout = records(layouts, len(stored)).layout
    return ak.Array(layout.with_parameter("__record__", name), behavior=behavior)


def as_awkward(table: Any, name: str, wanted: Collection[str]) -> ak.Array:
    """Any table that is no `ak.Array` as one. The `wanted` columns must be readable."""
    events = as_events(name, table)
    reader = TableReader(events, name, None)
    for column in wanted:
        reader.schema.refuse_unreadable(column, name)
    leaves = [leaf for leaf in reader.schema.leaves if leaf.kind != "map"]
    return user_array(reader.between(0, len(events), leaves), leaves, reader.schema)


def _usual_form(layout: Any, continuation: Callable[[], Any], **_: Any) -> Any:
    """A step of `ak.transform`: no option type without a null, and 64-bit offsets."""
    layout = continuation()
    if layout.is_option and not layout.mask_as_bool(valid_when=False).any():
        layout = layout.project()
    # Several of awkward's functions, such as `sort`, fail on Arrow's 32-bit offsets.
    return layout.to_ListOffsetArray64(False) if layout.is_list and not layout.is_regular else layout


def _from_arrow(
    array: Any, path: Path, depth: int, leaves: Collection[Leaf], names: Mapping[Path, str]
) -> ak.Array:
    """The part of a column at `path`, below `depth` levels of lists."""
    below = [leaf for leaf in leaves if leaf.path[: len(path)] == path]
    leaf = below[0]
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _from_arrow(array.dictionary_decode(), path, depth, below, names)
    if pa.types.is_null(kind):
        return with_nulls(
            ak.Array(ak.contents.EmptyArray()), np.ones(len(array), bool) if len(array) else None
        )
    if array.null_count:
        present = _from_arrow(array.drop_null(), path, depth, below, names)
        return with_nulls(present, array.is_null().to_numpy(zero_copy_only=False))
    if pa.types.is_struct(kind):
        fields = dict.fromkeys(inner.path[len(path)] for inner in below)
        layouts = {
            field: _from_arrow(array.field(field), (*path, field), depth, below, names).layout
            for field in fields
        }
        return ak.Array(records(layouts, len(array)).layout.with_parameter("__record__", names.get(path)))
    if not is_list(kind):
        return _values(array, leaf)
    counts = array.value_lengths().to_numpy()
    items = _from_arrow(array.flatten(), path, depth + 1, below, names)
    if leaf.tensor is not None and leaf.path == path and items.ndim == 1:
        return tensors(items, counts, leaf.tensor)
    size = leaf.shape[depth]
    return grouped(items, counts, size if (counts == size).all() else None)


def _values(array: Any, leaf: Leaf) -> ak.Array:
    if pa.types.is_decimal(array.type):
        return array_of(Values(decimals(array)))
    if leaf.is_uuid:
        array = uuid_texts(array)
    elif pa.types.is_time(leaf.type):
        array = array.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    elif pa.types.is_duration(leaf.type):
        array = array.cast(leaf.type)  # Parquet holds a duration as a plain integer.
    return ak.transform(_usual_form, ak.from_arrow(array))
