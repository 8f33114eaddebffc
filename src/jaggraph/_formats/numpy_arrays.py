"""The reader of NumPy's `.npz` and `.npy` files. An array's first axis is the events. No pickle is loaded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaggraph._dataset.reader import ReadOptions, Wanted, naming
from jaggraph._dataset.row_groups import common_length, other_lengths
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._formats.converted import ConvertedReader, local_path
from jaggraph._settings.tables import Table, table_of_columns

LONE_COLUMN = "data"  # what the array of a `.npy` file is called, unless it has fields
_PICKLED = (
    "it holds Python objects, which are pickled. If you trust the file, load it in a reader of your own"
)


class NumpyReader(ConvertedReader):
    """As in HDF5, the file has as many rows as most of the wanted arrays. The others are unreadable."""

    def _events(self, file: File, wanted: Wanted, options: ReadOptions) -> Table:
        with local_path(file) as path, naming(file):
            loaded = np.load(path, mmap_mode="r" if file.local else None, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                fields = loaded.dtype.names
                arrays = {name: loaded[name] for name in fields} if fields else {LONE_COLUMN: loaded}
                return _table(file, arrays, {}, wanted)
            with loaded:
                return _table(file, *_members(loaded), wanted)


def _members(archive: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The arrays of a `.npz` file, and why each of its other members cannot be read."""
    arrays = {}
    unreadable = {}
    for name in archive.files:
        try:
            arrays[name] = np.asarray(archive[name])
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            unreadable[name] = _PICKLED
    return arrays, unreadable


def _table(file: File, arrays: Mapping[str, Any], unreadable: Mapping[str, str], wanted: Wanted) -> Table:
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    single = dict.fromkeys(arrays.keys() - lengths.keys(), "it is a single value, and not one for each event")
    rows = common_length(lengths, None if wanted is None else frozenset(wanted))
    unreadable = {**unreadable, **single, **other_lengths(lengths, rows)}
    columns = {name: array for name, array in arrays.items() if name not in unreadable}
    if not columns:
        reasons = "".join(f' "{name}": {reason}.' for name, reason in unreadable.items())
        raise DataError(f"{file.name} has no array that can be read.{reasons}")
    table = table_of_columns(file.name, columns)
    table.unreadable |= unreadable
    return table
