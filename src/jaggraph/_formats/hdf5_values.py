"""The values of one HDF5 dataset: where they lie, and what the stored numbers mean.

They lie in the dataset's own file; or, for a virtual dataset, in other datasets, its sources. HDF5 itself
gives fill values for a source that it cannot open, so virtual datasets are put together here.
"""

import math
import os
import posixpath
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import h5py
import numpy as np

from jaggraph._dataset.reader import naming
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._formats.hdf5_file import UnreadableDataset, check_decodable, find_item, open_finished
from jaggraph._offsets import Array

Hyperslab = list[range]  # a regular part of an array: the indices that it selects along each axis
OpenHdf5 = Callable[[File], AbstractContextManager[Any]]  # opens a file as an `h5py.File`
_VirtualChain = tuple[tuple[Any, str], ...]  # the file and path of each virtual dataset that led to a source

_NUMBER_KINDS = frozenset("iuf")  # of NumPy's dtypes
_IRREGULAR = "it is virtual, and not made of fixed slices of its sources. Give those as the source instead"


@dataclass(frozen=True, eq=False)
class DatasetValues:
    """Where the values of one dataset lie. It holds no h5py object, and so keeps no file open.

    Attributes:
        chunk_rows: The rows in one of its HDF5 chunks, or 1 if it has none.
        first_byte: Where its values begin in the file, if they lie there just as they would in memory.
        parts: What a virtual dataset is made of; `None` for any other.
    """

    file: File
    path: str
    shape: tuple[int, ...]
    dtype: Any
    chunk_rows: int
    first_byte: int | None = None
    parts: "list[VirtualPart] | None" = None

    @property
    def is_virtual(self) -> bool:
        return self.parts is not None

    def files(self) -> Iterator[File]:
        """Its own file, and then those of all its sources. A file may come more than once."""
        yield self.file
        for part in self.parts or ():
            yield from part.source.files()

    def read(self, start: int, stop: int, open_file: OpenHdf5, dtype: Any = None) -> Array:
        """The rows `start:stop`. If `dtype` is another type, HDF5 converts them."""
        if self.first_byte is not None and dtype is None:
            return self._read_bytes(self.first_byte, start, stop)
        if self.parts is None:
            return self._read_stored(start, stop, open_file, dtype)
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for part in self.parts:
            part.fill(rows, start, self.dtype, open_file)
        return rows

    def _read_bytes(self, first_byte: int, start: int, stop: int) -> Array:
        """This spares opening the file with h5py, which takes longer than reading a megabyte."""
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        content = self.file.ranges().between(first_byte + start * row_bytes, first_byte + stop * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])

    def _read_stored(self, start: int, stop: int, open_file: OpenHdf5, dtype: Any) -> Array:
        with open_file(self.file) as root:
            dataset = root[self.path]
            if dtype is not None and dtype != self.dtype:
                dataset = dataset.astype(dtype)
            rows: Array = dataset[start:stop]
        # No h5py object may outlive the block above. If the garbage collector freed one on fsspec's thread
        # while another thread held h5py's lock and waited for fsspec, both would hang.
        del root, dataset
        return rows


class VirtualPart(NamedTuple):
    """One part of a virtual dataset: its values at `target` are those of `source` at `selection`.

    The two hyperslabs have the same shape, but for axes of length 1.
    """

    target: Hyperslab
    source: DatasetValues
    selection: Hyperslab

    def fill(self, rows: Array, start: int, dtype: Any, open_file: OpenHdf5) -> None:
        """Writes this part's share into `rows`, which stands for the virtual dataset from row `start` on.

        `dtype` is the virtual dataset's. Unlike that of `rows`, it may include inner axes.
        """
        target_rows, *target_inner = self.target
        overlap = slice(bisect_left(target_rows, start), bisect_left(target_rows, start + len(rows)))
        needed_rows = target_rows[overlap]
        if not needed_rows:
            return

        selection = list(self.selection)
        if len(target_rows) > 1:
            # The first axis of the selection that is longer than 1 is the one that counts the target's rows.
            row_axis = next(axis for axis, indices in enumerate(selection) if len(indices) > 1)
            selection[row_axis] = selection[row_axis][overlap]

        source_rows = selection[0]
        source_start = source_rows[0]
        from_source = self.source.read(source_start, source_rows[-1] + 1, open_file, dtype)
        selected = from_source[_as_index(selection, source_start)]
        destination = rows[_as_index([needed_rows, *target_inner], start)]
        destination[...] = selected.reshape(destination.shape)


def _as_index(hyperslab: Hyperslab, first_row: int) -> tuple[slice, ...]:
    """A hyperslab as a NumPy index, into an array that holds a dataset's rows from `first_row` on."""
    rows, *inner_axes = hyperslab
    row_slice = slice(rows[0] - first_row, rows[-1] + 1 - first_row, rows.step)
    inner_slices = [slice(indices.start, indices.stop, indices.step) for indices in inner_axes]
    return (row_slice, *inner_slices)


# Finding the sources


def locate_values(file: File, path: str, dataset: Any, chain: _VirtualChain = ()) -> DatasetValues:
    """Finds where the values of an `h5py.Dataset` lie, and opens and checks every source that it has.

    Raises `UnreadableDataset` if any value would be made up.
    """
    check_decodable(dataset)
    # This comes first, because HDF5 opens the sources of a growing dataset when it is asked for the shape.
    mappings = _virtual_mappings(dataset)
    targets = [_hyperslab(mapping.vspace, mapping.vspace.shape) for mapping in mappings]
    if not dataset.shape:
        raise UnreadableDataset("it is a single value, not one for each row")
    if not dataset.is_virtual:
        chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        return DatasetValues(file, path, dataset.shape, dataset.dtype, chunk_rows, _first_byte(dataset))

    link = (file.place, path)
    if link in chain:
        raise UnreadableDataset("it is virtual, and its sources lead back to it")
    if _count_covered(dataset.shape, targets) < dataset.size:
        raise UnreadableDataset(
            "it is virtual, and part of it has no source. Map all of it, or make it smaller"
        )
    parts = [
        _locate_part(file, dataset, mapping, target, (*chain, link))
        for mapping, target in zip(mappings, targets, strict=True)
    ]
    chunk_rows = max((part.source.chunk_rows for part in parts), default=1)
    return DatasetValues(file, path, dataset.shape, dataset.dtype, chunk_rows, parts=parts)


def _first_byte(dataset: Any) -> int | None:
    """See `DatasetValues`. HDF5 gives no offset for a dataset that is in chunks, or was never written."""
    dtype = dataset.dtype
    if dtype.hasobject or dtype.subdtype or dataset.id.get_storage_size() != dataset.nbytes:
        return None
    is_as_in_memory = dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
    has_text = "S" in str(dtype)  # whose padding HDF5 may change
    return dataset.id.get_offset() if is_as_in_memory and not has_text else None


def _virtual_mappings(dataset: Any) -> list[Any]:
    """Like h5py's `virtual_sources`, less the sources that give no value."""
    if not dataset.is_virtual:
        return []
    mappings = dataset.virtual_sources()
    return [mapping for mapping in mappings if mapping.vspace.get_select_type() != h5py.h5s.SEL_NONE]


def _locate_part(
    file: File, virtual: Any, mapping: Any, target: Hyperslab, chain: _VirtualChain
) -> VirtualPart:
    """Opens and checks the source that one `mapping` of the dataset `virtual` names."""
    # HDF5 stores these names as patterns, in which a percent sign is doubled.
    file_name = mapping.file_name.replace("%%", "%")
    path = mapping.dset_name.replace("%%", "%")
    try:
        source_file = file if file_name == "." else _find_source_file(file, file_name)
        with naming(source_file), open_finished(source_file) as root:
            source = _try_source(source_file, root, path, virtual, chain)
    except DataError as error:
        raise UnreadableDataset(f"it is virtual, and its source {str(error).rstrip('.')}") from None

    about_source = f'it is virtual, and its source "{path}" in {source_file.name}'
    if isinstance(source, str):
        raise UnreadableDataset(f"{about_source} cannot be read: {source}")
    selection = _hyperslab(mapping.src_space, source.shape)
    if not _lies_within(selection, source.shape) or _squeezed_shape(selection) != _squeezed_shape(target):
        raise UnreadableDataset(
            f"{about_source} has the shape {source.shape}, which does not fit its place. Create the virtual "
            "dataset again"
        )
    return VirtualPart(target, source, selection)


def _try_source(file: File, root: Any, path: str, virtual: Any, chain: _VirtualChain) -> DatasetValues | str:
    """The dataset at `path`, or the reason why it cannot be a source of `virtual`.

    The reason is returned and not raised, because `naming` would report any error as a damaged file.
    """
    try:
        dataset = find_item(root, path)
        if not isinstance(dataset, h5py.Dataset):
            return "it is not a dataset"
        source = locate_values(file, path, dataset, chain)
        if packing_of(dataset) not in (CfPacking(), packing_of(virtual)):
            return "it has a scale_factor, add_offset or fill value that the virtual dataset lacks"
    except UnreadableDataset as reason:
        return str(reason)
    are_both_numbers = source.dtype.kind in _NUMBER_KINDS and virtual.dtype.kind in _NUMBER_KINDS
    if source.dtype != virtual.dtype and not are_both_numbers:
        return f"its type is {source.dtype}, not {virtual.dtype}"
    return source


def _find_source_file(file: File, name: str) -> File:
    """The file that a virtual dataset of `file` calls `name`, from the places where HDF5 looks for it."""
    is_absolute = os.path.isabs(name)
    relative = posixpath.basename(name) if is_absolute else name
    beside_file = posixpath.join(posixpath.dirname(file.path), relative)

    if file.local:
        in_working_directory = os.path.abspath(relative)
        beside_link_target = os.path.join(os.path.dirname(os.path.realpath(file.path)), relative)
        paths = [beside_file, in_working_directory, beside_link_target]
        if is_absolute:
            paths.insert(0, name)
        candidates = [replace(file, name=path, path=path) for path in paths]
    else:
        shown_name = posixpath.join(posixpath.dirname(file.name), relative)
        candidates = [replace(file, name=shown_name, path=beside_file)]

    for candidate in candidates:
        with suppress(FileNotFoundError):
            return candidate.refreshed()
    raise UnreadableDataset(f"it is virtual, and its source {name} is missing. Put that beside this file")


def _hyperslab(dataspace: Any, shape: tuple[int, ...]) -> Hyperslab:
    """What an HDF5 dataspace selects in an array of that shape."""
    if dataspace.get_select_type() == h5py.h5s.SEL_ALL:
        return [range(size) for size in shape]
    if dataspace.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not dataspace.is_regular_hyperslab():
        raise UnreadableDataset(_IRREGULAR)

    hyperslab = []
    # Along each axis, HDF5 selects `count` runs of `block` indices, which begin `stride` apart.
    for start, stride, count, block in zip(*dataspace.get_regular_hyperslab(), strict=True):
        is_a_range = count == 1 or block in (1, stride)
        if h5py.h5s.UNLIMITED in (count, block) or not is_a_range:
            raise UnreadableDataset(_IRREGULAR)
        stop = start + (count - 1) * stride + block
        step = stride if block == 1 else 1
        hyperslab.append(range(start, stop, step))
    return hyperslab


def _lies_within(hyperslab: Hyperslab, shape: tuple[int, ...]) -> bool:
    if len(hyperslab) != len(shape):
        return False
    return all(not indices or indices[-1] < size for indices, size in zip(hyperslab, shape, strict=True))


def _squeezed_shape(hyperslab: Hyperslab) -> list[int]:
    """Its shape without the axes of length 1."""
    return [len(indices) for indices in hyperslab if len(indices) != 1]


def _count_covered(shape: tuple[int, ...], hyperslabs: list[Hyperslab]) -> int:
    """How many elements of an array of that shape lie in at least one of the hyperslabs."""
    dataspace = h5py.h5s.create_simple(shape)
    dataspace.select_none()
    for hyperslab in hyperslabs:
        starts = tuple(indices.start for indices in hyperslab)
        counts = tuple(len(indices) for indices in hyperslab)
        steps = tuple(indices.step for indices in hyperslab)
        dataspace.select_hyperslab(starts, counts, steps, op=h5py.h5s.SELECT_OR)
    return int(dataspace.get_select_npoints())


# What the stored numbers mean


class CfPacking(NamedTuple):
    """The attributes by which netCDF and the CF conventions say what a dataset's stored numbers mean.

    A value is `stored * scale + offset`, or null where `stored` is among `missing`. The defaults change
    nothing.

    Attributes:
        is_unsigned: Whether the bits of the stored signed integers are meant as unsigned ones.
    """

    scale: float = 1
    offset: float = 0
    missing: tuple[float, ...] = ()
    is_unsigned: bool = False

    @property
    def rescales(self) -> bool:
        return self.scale != 1 or self.offset != 0

    def unpack(self, stored: Array) -> tuple[Array, Array | None]:
        """The values; and if the dataset has marks for missing ones, a mask of those."""
        is_null = None
        if self.missing:
            # `==` rounds a mark to float32 for float32 values, as its writer did. `np.isin` would not.
            is_null = np.any([stored == mark for mark in self.missing], axis=0)
        values = stored
        if self.is_unsigned:
            values = values.view(values.dtype.str.replace("i", "u"))
        if self.rescales:
            values = values.astype(np.float64) * self.scale + self.offset
        return values, is_null


def packing_of(dataset: Any) -> CfPacking:
    """Reads the attributes of an `h5py.Dataset`. Raises `UnreadableDataset` if they make no sense."""
    scale = _attribute_number(dataset, "scale_factor", default=1)
    offset = _attribute_number(dataset, "add_offset", default=0)
    if dataset.dtype.kind not in _NUMBER_KINDS:
        if CfPacking(scale, offset).rescales:
            raise UnreadableDataset(
                "it has a scale_factor or add_offset, but not plain numbers. Store it unpacked"
            )
        return CfPacking()

    marks = _attribute_numbers(dataset, "_FillValue") + _attribute_numbers(dataset, "missing_value")
    missing = tuple(mark for mark in marks if not np.isnan(mark))  # A NaN is missing already.
    is_unsigned = False
    if dataset.dtype.kind == "i":
        # h5py gives the attribute as text or as bytes.
        is_unsigned = str(dataset.attrs.get("_Unsigned")).lower() in ("true", "b'true'")
    return CfPacking(scale, offset, missing, is_unsigned)


def _attribute_numbers(dataset: Any, name: str) -> list[float]:
    """The numbers in an attribute; none if the dataset lacks it."""
    numbers = np.ravel(dataset.attrs.get(name, []))
    if numbers.dtype.kind not in _NUMBER_KINDS:
        raise UnreadableDataset(f"its attribute {name} is not a number. Correct or remove it")
    return list(numbers.tolist())


def _attribute_number(dataset: Any, name: str, default: float) -> float:
    numbers = _attribute_numbers(dataset, name)
    if len(numbers) > 1:
        raise UnreadableDataset(f"its attribute {name} is not a single number. Correct or remove it")
    return numbers[0] if numbers else default
