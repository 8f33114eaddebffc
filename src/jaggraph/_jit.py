"""How the CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile at the first call, run without the GIL, and keep the machine code on disk.

    Numba notices changes only to a kernel's own file, so kernels never call into another one.
    """
    try:
        return cast(Function, numba.njit(function, nogil=True, cache=True))
    except RuntimeError:  # No folder is writable, as in a read-only container.
        return cast(Function, numba.njit(function, nogil=True))


def inline(function: Function) -> Function:
    """A step of an inner loop, pasted into the kernels that call it to spare the counting of references."""
    return cast(Function, numba.njit(function, inline="always"))
