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

_IN_OTHER_FILES = "its values lie in other files, which can be given as the source instead"
_PAGE_BYTES = 1 << 13
_CACHED_PAGES = 128

# The part of the superblock that we read, and the offsets of its fields.
_SUPERBLOCK_BYTES = 24
_VERSION_AT = 8
_OLD_FLAGS_AT = 20  # in versions 0 and 1
_FLAGS_AT = 11
_WRITER_FLAG = 1


class UnreadableDataset(Exception):
    """Says why a dataset cannot be a column."""


class H5pyStream(io.RawIOBase):
    """A `File` as h5py reads it. It caches small reads, which hold the indexes that each read consults."""

    def __init__(self, file: File) -> None:
        ranges = file.ranges()

        @lru_cache(_CACHED_PAGES)
        def read_page(number: int) -> bytes:
            return ranges.between(number * _PAGE_BYTES, (number + 1) * _PAGE_BYTES)

        self._ranges = ranges
        self._read_page = read_page

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._ranges.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._ranges.tell()
        size = len(buffer)
        if size > _PAGE_BYTES:
            data = self._ranges.between(start, start + size)
        else:
            first_page, offset = divmod(start, _PAGE_BYTES)
            last_page = (start + size - 1) // _PAGE_BYTES
            pages = b"".join(map(self._read_page, range(first_page, last_page + 1)))
            data = pages[offset : offset + size]
        memoryview(buffer)[: len(data)] = data
        self.seek(len(data), io.SEEK_CUR)
        return len(data)


def open_finished(file: File) -> Any:
    """Opens a file with h5py, if its writer has closed it. Rows that are still to come read as zeros."""
    root = h5py.File(H5pyStream(file), "r")
    superblock = file.ranges().between(root.userblock_size, root.userblock_size + _SUPERBLOCK_BYTES)
    if _has_writer(superblock):
        root.close()
        raise DataError(
            f"{file.name} is still open for writing, or its writer did not close it, so it may be half "
            'filled. Let the writer close it. If you know that it is complete, run "h5clear -s" on it.'
        )
    return root


def _has_writer(superblock: bytes) -> bool:
    if superblock[_VERSION_AT] < 2:
        # HDF5 1.6 and earlier left the flags at 3 in every file, so the writer's flag counts only alone.
        return superblock[_OLD_FLAGS_AT] == _WRITER_FLAG
    return bool(superblock[_FLAGS_AT] & _WRITER_FLAG)


def walk_datasets(group: Any, ancestors: tuple[Any, ...] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The path of each dataset under `group`, with the `h5py.Dataset` or the reason why it is out of reach.

    A link back to `group` or to one of its `ancestors` is not followed, since the walk would never end.
    """
    visiting = (*ancestors, group)
    for name in group:
        try:
            item = find_item(group, name)
        except UnreadableDataset as reason:
            yield prefix + name, str(reason)
            continue
        if isinstance(item, h5py.Dataset):
            yield prefix + name, item
        elif isinstance(item, h5py.Group) and item not in visiting:
            yield from walk_datasets(item, visiting, f"{prefix}{name}/")


def find_item(group: Any, path: str) -> Any:
    """The h5py object at `path` in `group`. Raises `UnreadableDataset` unless it is in the same file."""
    link = group.get(path, getlink=True)
    if isinstance(link, h5py.ExternalLink):
        raise UnreadableDataset(_IN_OTHER_FILES)
    if link is None:
        raise UnreadableDataset("there is no such dataset")
    item = group.get(path) if isinstance(link, h5py.SoftLink) else group[path]
    if item is None:
        raise UnreadableDataset(f"it links to {link.path}, which is not in the file")
    # Whichever file a link on the way names, HDF5 opens the same `H5pyStream` again.
    if item.id.fileno != group.id.fileno:
        raise UnreadableDataset(_IN_OTHER_FILES)
    return item


def check_decodable(dataset: Any) -> None:
    """Raises `UnreadableDataset` unless h5py can give the dataset's bytes as an array."""
    # Where such a file is short, HDF5 silently gives zeros.
    if dataset.external:
        raise UnreadableDataset("its values lie in raw files beside it. Store them in the HDF5 file")
    properties = dataset.id.get_create_plist()
    for number in range(properties.get_nfilters()):
        code, *_ = properties.get_filter(number)
        if not h5py.h5z.filter_avail(code):
            raise UnreadableDataset(
                f'it is compressed with filter {code}, which h5py lacks ("pip install hdf5plugin" adds most)'
            )
    try:
        dataset.dtype  # noqa: B018
    except TypeError:
        raise UnreadableDataset("h5py cannot read its type") from None
