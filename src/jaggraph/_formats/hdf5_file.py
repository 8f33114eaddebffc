"""Opens HDF5 files with h5py, and finds their datasets."""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

import h5py

from jaggraph._errors import DataError
from jaggraph._files.location import File

with suppress(ImportError):
    import_module("hdf5plugin")  # It adds Blosc, Zstandard and other filters to h5py.

ELSEWHERE = "its values lie in other files, which can be given as the source instead"
_BLOCK = 1 << 13


class Unreadable(Exception):
    """Why a dataset cannot be a column."""


class Stream(io.RawIOBase):
    """A file for h5py. It keeps the latest small reads, which hold the indexes that each read consults."""

    def __init__(self, file: File) -> None:
        self._ranges = ranges = file.ranges()
        self._block = lru_cache(128)(lambda number: ranges.between(number * _BLOCK, (number + 1) * _BLOCK))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._ranges.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, size = self._ranges.tell(), len(buffer)
        if size > _BLOCK:
            data = self._ranges.between(start, start + size)
        else:
            blocks = range(start // _BLOCK, (start + size - 1) // _BLOCK + 1)
            data = b"".join(map(self._block, blocks))[start % _BLOCK :][:size]
        memoryview(buffer)[: len(data)] = data
        self.seek(len(data), io.SEEK_CUR)
        return len(data)


def open_finished(file: File) -> Any:
    """The file, opened with h5py, if its writer has closed it. Rows that are still to come read as zeros."""
    root = h5py.File(Stream(file), "r")
    superblock = file.ranges().between(root.userblock_size, root.userblock_size + 24)
    # Bit 0 of the flags marks a writer. HDF5 1.6 and earlier left the flags at 3 in every file.
    if superblock[20] == 1 if superblock[8] < 2 else superblock[11] & 1:
        root.close()
        raise DataError(
            f"{file.name} is still open for writing, or its writer did not close it, so it may be half "
            'filled. Let the writer close it. If you know that it is complete, run "h5clear -s" on it.'
        )
    return root


def datasets(group: Any, above: tuple[Any, ...] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The path of each dataset under `group`, with the dataset or the reason why it is out of reach."""
    for name in group:
        try:
            item = find(group, name)
        except Unreadable as reason:
            yield prefix + name, str(reason)
            continue
        if isinstance(item, h5py.Dataset):
            yield prefix + name, item
        elif isinstance(item, h5py.Group) and item not in (*above, group):
            yield from datasets(item, (*above, group), f"{prefix}{name}/")


def find(group: Any, path: str) -> Any:
    """What `path` names below `group`, if that is in the same file."""
    link = group.get(path, getlink=True)
    if isinstance(link, h5py.ExternalLink):
        raise Unreadable(ELSEWHERE)
    if link is None:
        raise Unreadable("there is no such dataset")
    item = group.get(path) if isinstance(link, h5py.SoftLink) else group[path]
    if item is None:
        raise Unreadable(f"it links to {link.path}, which is not in the file")
    # Whichever file a link on the way names, HDF5 opens the same `Stream` again.
    if item.id.fileno != group.id.fileno:
        raise Unreadable(ELSEWHERE)
    return item


def check_decodable(dataset: Any) -> None:
    """Raises `Unreadable` unless h5py can give the dataset's bytes as an array."""
    # Where such a file is short, HDF5 silently gives zeros.
    if dataset.external:
        raise Unreadable("its values lie in raw files beside it. Store them in the HDF5 file")
    options = dataset.id.get_create_plist()
    for code, *_ in map(options.get_filter, range(options.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise Unreadable(
                f'it is compressed with filter {code}, which h5py lacks ("pip install hdf5plugin" adds most)'
            )
    try:
        dataset.dtype  # noqa: B018
    except TypeError:
        raise Unreadable("h5py cannot read its type") from None
