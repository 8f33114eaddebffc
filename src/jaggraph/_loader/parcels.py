"""How the results of a loader's workers reach whoever needs them next.

A worker puts the results of one task into a parcel. Between threads, that is just a list. Between processes,
it is a block of a file in memory, which all of them inherit. That file is not in `/dev/shm`, whose size is
often small, and it is gone as soon as the last process is, however that ends.
"""

import ctypes
import mmap
import os
import pickle
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch

from jaggraph._batch.device import pinned
from jaggraph._loader import pickling
from jaggraph._offsets import Array, ceil_div

Parcel = Any  # small, and of use only to the `Post` that made it
Put = Callable[[Any], None]


class Post(Protocol):
    """Only the loader's own thread makes and releases parcels. Workers fill them and look into them."""

    def new(self) -> Parcel: ...

    def filling(self, parcel: Parcel) -> AbstractContextManager[Put]:
        """Gives a function that adds an item."""

    def views(self, parcel: Parcel) -> list[Any]:
        """The items, whose arrays may only be read, and only until the parcel is released."""

    def copies(self, parcel: Parcel, pin_for: torch.device | None) -> Iterator[Any]:
        """The items, for the caller to keep. With a CUDA device, their tensors are page-locked."""

    def release(self, parcel: Parcel) -> None: ...

    def close(self) -> None: ...


class LocalPost:
    """Within one process."""

    def new(self) -> list[Any]:
        return []

    def filling(self, parcel: list[Any]) -> AbstractContextManager[Put]:
        return nullcontext(parcel.append)

    def views(self, parcel: list[Any]) -> list[Any]:
        return parcel

    def copies(self, parcel: list[Any], pin_for: torch.device | None) -> Iterator[Any]:
        while parcel:
            yield parcel.pop(0) if pin_for is None else pinned(parcel.pop(0), pin_for)

    def release(self, parcel: list[Any]) -> None:
        parcel.clear()

    def close(self) -> None:
        pass


_BLOCK_BYTES = 1 << 38  # from one block to the next. The file takes memory only where it has been written.
_HEADER = struct.Struct("qq")  # at the start of a block: where its table of items starts and stops
_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1

# Where an array's bytes start in the block, its NumPy or torch type, and its shape
_Placed = tuple[int, Any, tuple[int, ...]]


class SharedPost:
    """Between the processes that are forked after it is made. A parcel is where its block starts.

    Making one raises `OSError` where the system does not allow it.
    """

    def __init__(self) -> None:
        # `os.memfd_create` is missing from the builds of Python that are made for old systems, as conda's
        # are.
        self._file = ctypes.CDLL(None, use_errno=True).memfd_create(b"jaggraph", _CLOSE_ON_EXEC)
        if self._file < 0:
            raise OSError(ctypes.get_errno(), "no file in memory can be made")
        self._close = weakref.finalize(self, _close, self._file, os.getpid())
        os.ftruncate(self._file, _BLOCK_BYTES)  # which fails under `ulimit -f`
        self._num_blocks = 0
        self._free: list[int] = []

    def new(self) -> int:
        if self._free:
            return self._free.pop()
        self._num_blocks += 1
        block = (self._num_blocks - 1) * _BLOCK_BYTES
        self._write(_HEADER.pack(0, 0), block)
        return block

    def release(self, parcel: int) -> None:
        self._free.append(parcel)

    def close(self) -> None:
        self._close()

    @contextmanager
    def filling(self, parcel: int) -> Iterator[Put]:
        _, earlier_end = self._header(parcel)
        items: list[tuple[Any, ...]] = []
        placed: list[_Placed] = []
        end = _ALIGNMENT

        def set_aside(array: Any) -> int:
            nonlocal end
            placed.append((end, array.dtype, tuple(array.shape)))
            values = np.ascontiguousarray(array if isinstance(array, np.ndarray) else array.numpy(force=True))
            self._write(values, parcel + end)
            end += _rounded_up(values.nbytes, _ALIGNMENT)
            return len(placed) - 1

        def put(item: Any) -> None:
            content = pickling.dumps(item, set_aside)
            items.append((content, placed.copy()))
            placed.clear()

        yield put
        table = pickle.dumps(items)
        self._write(table, parcel + end)
        self._write(_HEADER.pack(end, end + len(table)), parcel)
        self._free_between(parcel + end + len(table), parcel + earlier_end)

    def views(self, parcel: int) -> list[Any]:
        _, end = self._header(parcel)
        block = mmap.mmap(self._file, end, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ, offset=parcel)

        def view(start: int, dtype: Any, shape: tuple[int, ...]) -> Array:
            return np.ndarray(shape, dtype, block, start)

        return [
            pickling.loads(content, [view(*array) for array in arrays])
            for content, arrays in self._table(parcel)
        ]

    def copies(self, parcel: int, pin_for: torch.device | None) -> Iterator[Any]:
        for content, arrays in self._table(parcel):
            # Each array gets memory of its own, or keeping a batch's labels would keep all of it.
            with nullcontext() if pin_for is None else torch.cuda.device(pin_for):
                copies = [self._copy(parcel + start, dtype, shape, pin_for) for start, dtype, shape in arrays]
            yield pickling.loads(content, copies)

    def _copy(self, start: int, dtype: Any, shape: tuple[int, ...], pin_for: torch.device | None) -> Any:
        copy: Any
        if isinstance(dtype, np.dtype):
            copy = values = np.empty(shape, dtype)
        elif pin_for is None:
            values = np.empty(shape, pickling.NUMPY_TYPES[dtype])
            copy = torch.from_numpy(values)
        else:
            copy = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
            values = copy.numpy()
        self._read_into(values, start)
        return copy

    # The file

    def _header(self, block: int) -> tuple[int, int]:
        return _HEADER.unpack(os.pread(self._file, _HEADER.size, block))

    def _table(self, block: int) -> list[tuple[bytes, list[_Placed]]]:
        """For each item, its pickle and the arrays that were left out of that."""
        start, stop = self._header(block)
        table = np.empty(stop - start, np.uint8)
        self._read_into(table, block + start)
        items: list[tuple[bytes, list[_Placed]]] = pickle.loads(table.data)
        return items

    # A call moves at most 2 GB, so these two repeat it.

    def _write(self, content: bytes | Array, position: int) -> None:
        size = len(content) if isinstance(content, bytes) else content.nbytes
        done = os.pwrite(self._file, content, position)  # type: ignore[arg-type]
        while done < size:
            done += os.pwrite(self._file, memoryview(content).cast("B")[done:], position + done)  # type: ignore[arg-type]

    def _read_into(self, values: Array, position: int) -> None:
        done = os.preadv(self._file, [values], position)  # type: ignore[list-item]
        while done < values.nbytes:
            done += os.preadv(self._file, [values.data.cast("B")[done:]], position + done)

    def _free_between(self, start: int, stop: int) -> None:
        """Gives back the memory of the pages between two positions."""
        start = _rounded_up(start, mmap.PAGESIZE)
        if stop > start:
            with mmap.mmap(self._file, stop - start, offset=start) as pages:
                pages.madvise(mmap.MADV_REMOVE)


def _rounded_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def _close(file: int, owner: int) -> None:
    if os.getpid() == owner:
        os.ftruncate(file, 0)  # Other children of this process may have inherited the file.
    os.close(file)
