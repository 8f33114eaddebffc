"""How the CPU kernels are compiled and cached. Only this module uses the private parts of Numba's cache."""

import ctypes
import hashlib
import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.core import cgutils, types
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import intrinsic

from jaggraph._files import drafts
from jaggraph._offsets import Array

F = TypeVar("F", bound=Callable[..., Any])

_DIGEST_BYTES = 32  # of SHA-256


def kernel(function: F) -> F:
    """Compile at the first call, run without the GIL, and keep the machine code on disk.

    It is compiled again when its own file changes, or a file of ours that it imports as a module. So a kernel
    calls into another file as `module.name`, and never through `from module import name`.
    """
    if numba.config.DISABLE_JIT:
        return cast(F, _refuse_to_interpret)
    compiled: Any = numba.njit(function, nogil=True)
    # This would import the Numba extensions of every installed package, which only compiling needs.
    compiled._compilation_chain_init_hook = lambda: None
    with suppress(RuntimeError):  # No folder is writable, as in a read-only container.
        cache: Any = _KernelCache(function)
        version = numba.__version__, cache._impl.locator.get_source_stamp(), _imported(function)
        cache._cache_file = _CacheFiles(Path(cache.cache_path), cache._impl.filename_base, version)
        compiled._cache = cache
    return cast(F, compiled)


def _refuse_to_interpret(*_: Any) -> None:
    raise ValueError(
        "NUMBA_DISABLE_JIT is set, but jaggraph's kernels work on addresses and run only compiled. Unset it."
    )


def _imported(function: Callable[..., Any]) -> list[object]:
    """What Numba may build into a kernel from other files: integer constants, and our modules."""
    values = function.__globals__.values()
    modules = [
        value for value in values if isinstance(value, ModuleType) and value.__name__.startswith("jaggraph.")
    ]
    sources = [hashlib.sha256(Path(str(module.__file__)).read_bytes()).digest() for module in modules]
    return [*sources, *(value for value in values if type(value) is int)]


def inline(function: F) -> F:
    """A step of an inner loop, pasted into the kernels that call it to spare the counting of references."""
    return cast(F, numba.njit(function, inline="always"))


# Kernels take arrays by address, so that one compilation serves every type and width. Their callers keep the
# arrays alive, and see that the ranges lie inside them.


def address(array: Array) -> int:
    """Where a contiguous array's bytes begin."""
    if array.flags.writeable and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return int(array.ctypes.data)  # This works on any array, but takes three times as long.


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * int(array.itemsize)


@intrinsic  # type: ignore[untyped-decorator]
def move(_: Any, target: Any, source: Any, size: Any) -> Any:
    """In a kernel, copies `size` bytes from the address `source` to the address `target`."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        to = builder.inttoptr(args[0], cgutils.voidptr_t)
        origin = builder.inttoptr(args[1], cgutils.voidptr_t)
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def pointer(_: Any, location: Any) -> Any:
    """In a kernel, an address as the pointer that `numba.carray` takes."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own first imports all that it needs to compile, which takes 0.6 s and 70 MiB.
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        # On a full disk the kernel still runs, and the next process compiles it again.
        with suppress(OSError):
            super().save_overload(sig, data)


class _CacheFiles:
    """A kernel's machine code on disk, with one file for each signature.

    Numba's own store numbers its files through a shared index, so two processes that save at once can
    leave one signature pointing at the code of another.
    """

    def __init__(self, folder: Path, name: str, version: object) -> None:
        self.folder = folder
        self.name = name
        self.version = repr(version).encode()

    def _path(self, key: object) -> Path:
        variant = repr((key, numba.config.BOUNDSCHECK)).encode()
        return self.folder / f"{self.name}.{hashlib.sha256(variant).hexdigest()[:24]}.nbc"

    def _digest(self, code: bytes) -> bytes:
        return hashlib.sha256(self.version + code).digest()

    def load(self, key: object) -> Any:
        """The saved code, or `None` if it is missing, damaged or out of date."""
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        code = content[_DIGEST_BYTES:]
        return pickle.loads(code) if content[:_DIGEST_BYTES] == self._digest(code) else None

    def save(self, key: object, data: object) -> None:
        code = dumps(data)
        with drafts.atomic(self._path(key)) as draft:
            draft.write_bytes(self._digest(code) + code)
