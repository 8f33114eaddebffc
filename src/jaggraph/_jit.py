"""How the CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile at the first call, run without the GIL, and keep the machine code on disk.

    Numba notices changes only to a kernel's own file, so kernels never call into another one.
    """
    return _compiled(function, nogil=True)


def brief(function: Function) -> Function:
    """A kernel of a few microseconds, which keeps the GIL.

    Each time a worker takes the GIL back, a busy training loop stalls for tens of microseconds. NumPy gives
    it up in any operation on over 500 values, so the small steps of a batch are written as such kernels.
    """
    return _compiled(function, nogil=False)


def _compiled(function: Function, nogil: bool) -> Function:
    try:
        return cast(Function, numba.njit(function, nogil=nogil, cache=True))
    except RuntimeError:  # No folder is writable, as in a read-only container.
        return cast(Function, numba.njit(function, nogil=nogil))


def inline(function: Function) -> Function:
    """A step of an inner loop, pasted into the kernels that call it to spare the counting of references."""
    return cast(Function, numba.njit(function, inline="always"))
