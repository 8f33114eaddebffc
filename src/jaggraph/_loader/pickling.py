"""How values and errors get from a forked worker to another process of the same family.

Arrays and tensors are left out of the pickle, so that each is copied just once on its way.
"""

import io
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from jaggraph._batch import graphs


def dumps(value: Any, set_aside: Callable[[Any], int] | None = None) -> bytes:
    """`set_aside` gets each plain array or tensor, and gives its number among the `arrays` of `loads`."""
    file = io.BytesIO()
    _Pickler(file, set_aside).dump(value)
    return file.getvalue()


def loads(content: bytes, arrays: Sequence[Any] = ()) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(content))
    unpickler.persistent_load = arrays.__getitem__  # type: ignore[method-assign]
    return unpickler.load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, set_aside: Callable[[Any], int] | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._set_aside = set_aside
        # By id. The array is kept, so that its id stays unique.
        self._numbers: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) not in (np.ndarray, torch.Tensor) or self._set_aside is None:
            return None
        if id(value) not in self._numbers:
            if not _is_plain(value):
                return None
            self._numbers[id(value)] = self._set_aside(value), value
        number, _ = self._numbers[id(value)]
        return number

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and not _is_importable(value):
            return _class_with_id, (id(value), value.__qualname__)
        return graphs.reduced(value)


def _is_plain(array: Any) -> bool:
    """Whether its type, shape and bytes are all there is to it."""
    if isinstance(array, np.ndarray):
        return array.dtype.kind in "biuf"
    is_dense = array.is_cpu and array.layout == torch.strided and not array.is_nested
    return is_dense and array.dtype in _IN_NUMPY and not array.requires_grad and not vars(array)


_IN_NUMPY = {
    getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}


# A class that is defined in a function has no name to import it by. But a fork leaves it at the same address.


def _is_importable(kind: type) -> bool:
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is kind or kind.__module__ == "builtins"


@lru_cache(maxsize=64)
def _class_with_id(number: int, name: str) -> type:
    unseen: list[type] = [object]
    while unseen:
        kind = unseen.pop()
        if id(kind) == number and kind.__qualname__ == name:
            return kind
        subclasses: list[type] = type.__subclasses__(kind)
        unseen += [subclass for subclass in subclasses if subclass.__base__ is kind]
    raise pickle.UnpicklingError(f"the class {name} exists only in a worker process")


# Errors


class WorkerTraceback(Exception):
    """The cause of an error from a worker process. Its message shows where that was raised."""


class PackedError(NamedTuple):
    """An error on its way to the parent. `content` is its pickle, if there is one that keeps its message."""

    content: bytes | None
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "PackedError":
        content = None
        for candidate in _ways_to_pickle(error):
            with suppress(Exception):
                pickled = dumps(candidate)
                copy = loads(pickled)
                if type(copy) is type(error) and str(copy) == str(error):
                    content = pickled
                    break
        return cls(content, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

    def unpacked(self) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        if self.content is not None:
            with suppress(Exception):
                error = loads(self.content)
        error.__cause__ = WorkerTraceback(f"\n\n{self.traceback}")
        return error


def _ways_to_pickle(error: BaseException) -> Iterator[Any]:
    """Pickle calls an error's class with its `args`, which fails for many. The others call no `__init__`."""
    yield error
    attributes = {name: value for name, value in vars(error).items() if _can_pickle(value)}
    yield _WithoutInit(type(error), error.args, attributes)
    yield _WithoutInit(type(error), (str(error),), attributes)


def _can_pickle(value: Any) -> bool:
    with suppress(Exception):
        dumps(value)
        return True
    return False


class _WithoutInit(NamedTuple):
    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_error, tuple(self)


def _bare_error(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
