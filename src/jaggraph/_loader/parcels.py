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
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from jaggraph._batch.device import pinned, pinned_copy
from jaggraph._loader import pickling
from jaggraph._loader.forking import THREADS_INSTEAD
from jaggraph._offsets import Array, round_up

Parcel = Any  # small, and of use only to the `Post` that made it
Put = Callable[[Any], None]


class Post(Protocol):
    """Only the loader's own thread makes and releases parcels. Workers fill them and look into them."""

    def new(self, filler: str) -> Parcel:
        """`filler` names who will fill it. Each gets the same memory again, which it has mapped already."""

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

    def new(self, filler: str) -> list[Any]:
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
_MAPPING_STEP = 64 << 20
_HEADER = struct.Struct("qqq")  # at a block's start: its table's start and stop, and its bytes in memory
_ALIGNMENT = 64
_COPIED_AT_ONCE = 4 << 20
_CLOSE_ON_EXEC = 1
_PUNCH_HOLE = 3  # and keep the file's size
_MADV_POPULATE_WRITE = 23

_LARGE_MASK_BYTES = 1 << 22
_SPARSE_SHARE = 1 / 16  # If less of a large mask's words have a true value, it travels as their positions.


class _Kind(NamedTuple):
    """What an array in a block stands for. With `mask_shape`, it has the true positions of such a tensor."""

    is_tensor: bool
    mask_shape: tuple[int, ...] | None = None


_ARRAY = _Kind(is_tensor=False)
_TENSOR = _Kind(is_tensor=True)
# Where an array's bytes start in the block, its NumPy type, its shape, and its kind
_Placed = tuple[int, str, tuple[int, ...], _Kind]


class SharedPost:
    """Between the processes that are forked after it is made. A parcel is where its block starts.

    Making one raises `OSError` where the system does not allow it.
    """

    def __init__(self) -> None:
        # Conda builds Python for old systems, and so without `os.memfd_create`.
        self._file = ctypes.CDLL(None, use_errno=True).memfd_create(b"jaggraph", _CLOSE_ON_EXEC)
        if self._file < 0:
            raise OSError(ctypes.get_errno(), "no file in memory can be made")
        self._close = weakref.finalize(self, _close, self._file, os.getpid())
        os.ftruncate(self._file, _BLOCK_BYTES)  # which fails under `ulimit -f`
        self._fillers: list[str] = []  # of each block
        self._free: defaultdict[str, list[int]] = defaultdict(list)
        self._mappings: dict[int, mmap.mmap] = {}  # They are kept, since a page's first use is slow.
        self._populated: dict[int, int] = {}  # of each mapping, the bytes that are ready to be written

    def new(self, filler: str) -> int:
        if self._free[filler]:
            return self._free[filler].pop()
        block = len(self._fillers) * _BLOCK_BYTES
        os.ftruncate(self._file, block + _BLOCK_BYTES)
        self._fillers.append(filler)
        return block

    def release(self, parcel: int) -> None:
        self._free[self._fillers[parcel // _BLOCK_BYTES]].append(parcel)

    def close(self) -> None:
        self._mappings = {}
        self._close()

    @contextmanager
    def filling(self, parcel: int) -> Iterator[Put]:
        items: list[tuple[bytes, list[_Placed]]] = []
        placed: list[_Placed] = []
        end = _ALIGNMENT
        _, _, in_memory = _HEADER.unpack_from(self._mapped(parcel, _HEADER.size))

        def set_aside(array: Any) -> int:
            nonlocal end
            values, kind = _to_send(array)
            block = self._mapped(parcel, end + values.nbytes)
            self._populate(parcel, end + values.nbytes)
            np.copyto(np.ndarray(values.shape, values.dtype, block, end), values)
            placed.append((end, values.dtype.str, values.shape, kind))
            end += round_up(values.nbytes, _ALIGNMENT)
            return len(placed) - 1

        def put(item: Any) -> None:
            try:
                content = pickling.dumps(item, set_aside)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise TypeError(
                    "what augment, graph_transform or batch_transform returns cannot leave its worker "
                    f"process: {error}. Return tensors and other values that pickle can save, or "
                    f"{THREADS_INSTEAD}."
                ) from error
            items.append((content, placed.copy()))
            placed.clear()

        yield put
        table = pickle.dumps(items)
        stop = end + len(table)
        block = self._mapped(parcel, stop)
        block[end:stop] = table

        # If the block was much fuller before, the rest of its memory is given back.
        needed = round_up(stop, mmap.PAGESIZE)
        if in_memory > needed + needed // 4:
            self._mapped(parcel, in_memory).madvise(mmap.MADV_REMOVE, needed, in_memory - needed)
            self._populated[parcel] = min(self._populated[parcel], needed)
            in_memory = 0
        _HEADER.pack_into(block, 0, end, stop, max(in_memory, needed))

    def views(self, parcel: int) -> list[Any]:
        return [
            pickling.loads(content, [values for values, _ in arrays])
            for content, arrays in self._items(parcel)
        ]

    def copies(self, parcel: int, pin_for: torch.device | None) -> Iterator[Any]:
        # Small ones are made in one go: after a training step, the processor's caches have none of this code.
        # Many large ones would be freed together, and the allocator would give their pages back each time.
        items: list[Any] = []
        copied_bytes = 0
        for content, arrays in self._items(parcel):
            with nullcontext() if pin_for is None else torch.cuda.device(pin_for):
                # Each array gets memory of its own, or keeping a batch's labels would keep all of it.
                copies = [_copy(values, kind, pin_for is not None) for values, kind in arrays]
                items.append(pickling.loads(content, copies))
            copied_bytes += sum(copy.nbytes for copy in copies)
            del copies
            if copied_bytes >= _COPIED_AT_ONCE:
                yield from _emptied(items)
                copied_bytes = 0
        yield from _emptied(items)

    def _items(self, parcel: int) -> Iterator[tuple[bytes, list[tuple[Array, _Kind]]]]:
        """Each item's pickle; and the arrays that were left out of that, each with its kind."""
        start, stop, _ = _HEADER.unpack_from(self._mapped(parcel, _HEADER.size))
        block = self._mapped(parcel, stop)
        for content, placed in pickle.loads(block[start:stop]):
            arrays = [(np.ndarray(shape, dtype, block, at), kind) for at, dtype, shape, kind in placed]
            yield content, arrays

    def _mapped(self, parcel: int, size: int) -> mmap.mmap:
        """At least the first `size` bytes of a block."""
        block = self._mappings.get(parcel)
        if block is None or len(block) < size:
            length = round_up(4 * size, _MAPPING_STEP)
            block = self._mappings[parcel] = mmap.mmap(self._file, length, offset=parcel)
            self._populated[parcel] = 0
        return block

    def _populate(self, parcel: int, size: int) -> None:
        """Gets the pages of a mapping's first `size` bytes in one call, instead of by a fault for each."""
        start = self._populated[parcel]
        if size > start:
            stop = self._populated[parcel] = round_up(size, mmap.PAGESIZE)
            with suppress(OSError):  # Linux has it from 5.14 on.
                self._mappings[parcel].madvise(_MADV_POPULATE_WRITE, start, stop - start)


def _emptied(items: list[Any]) -> Iterator[Any]:
    """The items in order. The list lets go of each, so that its memory is free once the caller drops it."""
    while items:
        yield items.pop(0)


def _to_send(array: Any) -> tuple[Array, _Kind]:
    """A mask of objects by hits may take hundreds of megabytes, nearly all of them false."""
    if isinstance(array, np.ndarray):
        return array, _ARRAY
    values = array.numpy(force=True)
    if values.nbytes < _LARGE_MASK_BYTES or values.dtype != bool:
        return values, _TENSOR

    # NumPy passes over the false values twice as fast if it takes eight at a time, as one word.
    flags = values.ravel()
    in_words = len(flags) - len(flags) % 8
    words = np.flatnonzero(flags[:in_words].view(np.uint64).astype(bool))
    if 8 * len(words) > _SPARSE_SHARE * len(flags):
        return values, _TENSOR
    candidates = np.append(8 * words[:, None] + np.arange(8), np.arange(in_words, len(flags)))
    return candidates[flags[candidates]], _Kind(is_tensor=True, mask_shape=values.shape)


def _copy(values: Array, kind: _Kind, pin: bool) -> Any:
    if not kind.is_tensor:
        return values.copy()
    if kind.mask_shape is None:
        tensor = torch.from_numpy(values if pin else values.copy())
    else:
        mask = np.zeros(kind.mask_shape, bool)
        mask.reshape(-1)[values] = True
        tensor = torch.from_numpy(mask)
    return pinned_copy(tensor) if pin else tensor


def _close(file: int, owner: int) -> None:
    """Frees the memory, even if other children of this process have inherited the file."""
    if os.getpid() == owner:
        # After `ftruncate`, a debugger that looked at a view which is still mapped would crash.
        size = ctypes.c_int64(os.fstat(file).st_size)
        ctypes.CDLL(None).fallocate(file, _PUNCH_HOLE, ctypes.c_int64(0), size)
    os.close(file)
