"""Where the values of an HDF5 dataset lie: in its own file, or for a virtual dataset, in other datasets.

HDF5 itself gives fill values for a source that it cannot open, so virtual datasets are put together here.
"""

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
from jaggraph._formats.hdf5_file import Unreadable, check_decodable, find, open_finished
from jaggraph._formats.hdf5_packing import Packing, packing_of
from jaggraph._offsets import Array

Box = list[range]  # the positions along each axis
Chain = tuple[tuple[Any, str], ...]  # the virtual datasets that led to a source: their files and paths
Opener = Callable[[File], AbstractContextManager[Any]]
_IRREGULAR = "it is virtual, and not made of fixed slices of its sources. Give those as the source instead"


class Part(NamedTuple):
    """The positions `target` of a virtual dataset hold those at `taken` in `source`."""

    target: Box
    source: "Values"
    taken: Box


@dataclass(frozen=True, eq=False)
class Values:
    """One dataset. `block` is the rows of one of its HDF5 chunks. Only a virtual one has `parts`."""

    file: File
    path: str
    shape: tuple[int, ...]
    dtype: Any
    block: int
    parts: list[Part] | None = None

    def files(self) -> Iterator[File]:
        yield self.file
        for part in self.parts or ():
            yield from part.source.files()

    def read(self, start: int, end: int, opener: Opener, dtype: Any = None) -> Array:
        """Rows `start:end`. If `dtype` is another type, HDF5 converts them."""
        if self.parts is None:
            # No h5py object outlives this block. If the garbage collector freed one on fsspec's thread while
            # another thread held h5py's lock and waited for fsspec, both would hang.
            with opener(self.file) as root:
                dataset, is_same = root[self.path], dtype is None or dtype == self.dtype
                values: Array = (dataset if is_same else dataset.astype(dtype))[start:end]
            del root, dataset
            return values
        values = np.empty((end - start, *self.shape[1:]), self.dtype)
        for (rows, *across), source, taken in self.parts:
            inside = slice(bisect_left(rows, start), bisect_left(rows, end))
            if not (kept := rows[inside]):
                continue
            if len(rows) > 1:
                # The two boxes differ only in axes of length 1, so the first longer axis counts the rows.
                axis = next(axis for axis, each in enumerate(taken) if len(each) > 1)
                taken = [*taken[:axis], taken[axis][inside], *taken[axis + 1 :]]
            block = source.read(taken[0][0], taken[0][-1] + 1, opener, self.dtype)
            place = values[_slices([kept, *across], start)]
            place[...] = block[_slices(taken, taken[0][0])].reshape(place.shape)
        return values


def locate(file: File, path: str, dataset: Any, above: Chain = ()) -> Values:
    """Opens and checks every source of `dataset`, and raises `Unreadable` if any value would be made up."""
    check_decodable(dataset)
    # This comes first, because HDF5 opens the sources of a growing dataset when it is asked for the shape.
    mappings = _mappings(dataset) if dataset.is_virtual else []
    targets = [_box(each.vspace, each.vspace.shape) for each in mappings]
    if not dataset.shape:
        raise Unreadable("it is a single value, not one for each row")
    if not dataset.is_virtual:
        return Values(file, path, dataset.shape, dataset.dtype, dataset.chunks[0] if dataset.chunks else 1)
    if (link := (file.place, path)) in above:
        raise Unreadable("it is virtual, and its sources lead back to it")
    if _covered(dataset.shape, targets) < dataset.size:
        raise Unreadable("it is virtual, and part of it has no source. Map all of it, or make it smaller")
    parts = [_part(file, dataset, *each, (*above, link)) for each in zip(mappings, targets, strict=True)]
    block = max((part.source.block for part in parts), default=1)
    return Values(file, path, dataset.shape, dataset.dtype, block, parts)


def _mappings(virtual: Any) -> list[Any]:
    """Like h5py's `virtual_sources`, less the sources that give no value."""
    return [each for each in virtual.virtual_sources() if each.vspace.get_select_type() != h5py.h5s.SEL_NONE]


def _part(file: File, virtual: Any, mapping: Any, target: Box, above: Chain) -> Part:
    name, path = mapping.file_name.replace("%%", "%"), mapping.dset_name.replace("%%", "%")
    try:
        other = file if name == "." else _beside(file, name)
        with naming(other), open_finished(other) as root:
            source = _source(other, root, path, virtual, above)
    except DataError as error:
        raise Unreadable(f"it is virtual, and its source {str(error).rstrip('.')}") from None
    if isinstance(source, str):
        raise Unreadable(f'it is virtual, and its source "{path}" in {other.name} cannot be read: {source}')
    taken = _box(mapping.src_space, source.shape)
    fits = len(taken) == len(source.shape) and all(
        each[-1] < size for each, size in zip(taken, source.shape, strict=True) if each
    )
    if not fits or [len(r) for r in taken if len(r) != 1] != [len(r) for r in target if len(r) != 1]:
        raise Unreadable(
            f'it is virtual, and its source "{path}" in {other.name} has the shape {source.shape}, which '
            "does not fit its place. Create the virtual dataset again"
        )
    return Part(target, source, taken)


def _source(file: File, root: Any, path: str, virtual: Any, above: Chain) -> Values | str:
    """The dataset at `path`, or the reason why it cannot be a source of `virtual`."""
    try:
        if not isinstance(dataset := find(root, path), h5py.Dataset):
            return "it is not a dataset"
        source = locate(file, path, dataset, above)
        if packing_of(dataset) not in (Packing(), packing_of(virtual)):
            return "it has a scale_factor, add_offset or fill value that the virtual dataset lacks"
    except Unreadable as reason:
        return str(reason)
    if source.dtype != virtual.dtype and not {source.dtype.kind, virtual.dtype.kind} <= set("iuf"):
        return f"its type is {source.dtype}, not {virtual.dtype}"
    return source


def _beside(file: File, name: str) -> File:
    """The file that a virtual dataset of `file` calls `name`, from the places where HDF5 looks for it."""
    relative = posixpath.basename(name) if os.path.isabs(name) else name
    paths = [posixpath.join(posixpath.dirname(file.path), relative)]
    if file.local:
        paths = [name] * os.path.isabs(name) + paths
        paths += [
            os.path.abspath(relative),
            os.path.join(os.path.dirname(os.path.realpath(file.path)), relative),
        ]
    for path in paths:
        shown = path if file.local else posixpath.join(posixpath.dirname(file.name), relative)
        with suppress(FileNotFoundError):
            return replace(file, name=shown, path=path).refreshed()
    raise Unreadable(f"it is virtual, and its source {name} is missing. Put that beside this file")


def _box(space: Any, shape: tuple[int, ...]) -> Box:
    """What an HDF5 dataspace selects in an array of that shape."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return [range(size) for size in shape]
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        raise Unreadable(_IRREGULAR)
    box = []
    for start, stride, count, block in zip(*space.get_regular_hyperslab(), strict=True):
        if h5py.h5s.UNLIMITED in (count, block) or not (count == 1 or block in (1, stride)):
            raise Unreadable(_IRREGULAR)
        box.append(range(start, start + (count - 1) * stride + block, stride if block == 1 else 1))
    return box


def _covered(shape: tuple[int, ...], boxes: list[Box]) -> int:
    """How many positions lie in at least one of the boxes."""
    space = h5py.h5s.create_simple(shape)
    space.select_none()
    for box in boxes:
        starts, counts, steps = zip(*((each.start, len(each), each.step) for each in box), strict=True)
        space.select_hyperslab(starts, counts, steps, op=h5py.h5s.SELECT_OR)
    return int(space.get_select_npoints())


def _slices(box: Box, first: int) -> tuple[slice, ...]:
    """`box` as an index into an array that begins with row `first`."""
    rows, *across = box
    return slice(rows[0] - first, rows[-1] + 1 - first, rows.step), *(
        slice(r.start, r.stop, r.step) for r in across
    )
