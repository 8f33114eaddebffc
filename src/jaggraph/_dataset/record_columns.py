"""Columns that are still side by side in the records of their file, as the fields of an HDF5 table are.

Taking such fields apart costs more than reading them, and in a padded table most records are dropped anyway.
So a reader may give the records whole, as one Arrow column of raw bytes. That can be sliced and joined like
any other. Its fields are then seen as NumPy views, and only the values that are kept get copied.
"""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._offsets import Array

# The column's name is this, and then JSON with each field's type and first byte. So only records that are
# laid out alike are joined.
_PREFIX = "records()"


def record_column(records: Array, fields: dict[str, str]) -> tuple[str, Any]:
    """The name and the Arrow array of the column that holds a structured array `[rows, items]`.

    `fields` has the name of the record's field for each column that it stands for. Those are numbers.
    """
    assert records.dtype.fields is not None
    places = {}
    for column, name in fields.items():
        dtype, first_byte, *_ = records.dtype.fields[name]
        places[column] = dtype.str, first_byte
    content = pa.py_buffer(np.ascontiguousarray(records).view(np.uint8))
    items = pa.Array.from_buffers(pa.binary(records.itemsize), records.size, [None, content])
    lists = pa.FixedSizeListArray.from_arrays(items, records.shape[1])
    return _PREFIX + json.dumps(places), lists


def fields_of(batch: Any) -> dict[str, Array]:
    """Each column that lies in records, as a view `[rows, items]`."""
    views = {}
    for name in batch.schema.names:
        if not name.startswith(_PREFIX):
            continue
        lists = batch[name]
        items = lists.flatten()
        size = items.type.byte_width
        shape = (len(lists), lists.type.list_size)
        for column, (dtype, first_byte) in json.loads(name.removeprefix(_PREFIX)).items():
            start = items.offset * size + first_byte
            views[column] = np.ndarray(shape, dtype, items.buffers()[1], start, (shape[1] * size, size))
    return views


def with_plain_columns(batch: Any, names: Collection[str]) -> Any:
    """`batch` with an ordinary column for each of `names` that lies in records."""
    if not isinstance(batch, pa.RecordBatch):
        return batch
    for name, values in fields_of(batch).items():
        if name in names:
            items = pa.array(np.ascontiguousarray(values).reshape(-1))
            batch = batch.append_column(name, pa.FixedSizeListArray.from_arrays(items, values.shape[1]))
    return batch
