"""Finds NumPy's float32 loops for a kernel to call. Only this module uses NumPy's private parts.

NumPy offers them to compilers such as Numba through a capsule, whose name changes if its layout does.
"""

import ctypes
from functools import cache

import numpy as np

_CAPSULE = b"numpy_1.24_ufunc_call_info"
_KEPT: list[object] = []  # the capsules, which own what the addresses point to


class _CallInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("loop", "context", "data")),
        ("needs_gil", ctypes.c_bool),
    )


@cache
def float32_loop(name: str) -> tuple[int, int, int] | None:
    """The addresses of a ufunc's loop, context and data; `None` if it has none that runs without the GIL."""
    ufunc = getattr(np, name)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    try:
        _, capsule = ufunc._resolve_dtypes_and_context((np.dtype(np.float32),) * ufunc.nargs)
        ufunc._get_strided_loop(capsule)
        info = _CallInfo.from_address(pointer_of(capsule, _CAPSULE))
    except (AttributeError, TypeError, ValueError):
        return None
    _KEPT.append(capsule)
    return None if info.needs_gil else (info.loop, info.context, info.data)
