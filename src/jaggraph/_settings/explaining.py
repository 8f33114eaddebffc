"""Turns pydantic's report on some settings into a message that names each setting, and says what to write."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from jaggraph._errors import FUNCTION_AS_EXPRESSION, as_typed
from jaggraph._settings.signatures import is_pyg_transform, pyg_transform_error

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)

_TYPE_NAME = re.compile(r".*\[.*|constrained-.*|str|int|float|bool|Scaling")
_SHOULD_BE = "Input should be "

# For an argument that is a dict: the key under which a plain value in its place probably belongs
_MAIN_KEYS = {"event": "y", "edges": "k", "reweight": "by"}
# What to add if one of these has the wrong type
_HINTS = {
    "standardize": 'It names event tensors, as in ["y"]. For the nodes\' x, put "standardize": True in nodes',
    "cut": 'Join several conditions with "and"',
    "missing": "To leave out events or nodes, use a cut",
    "EventDataModule.cache": 'It is the path of a folder, such as "prepared"',
}


_is_explaining = ContextVar("is_explaining", default=False)


@contextmanager
def explaining(argument: str) -> Iterator[None]:
    """Turns pydantic's error into a `ValueError` that names the argument, and says what it may be."""
    token = _is_explaining.set(True)
    try:
        yield
    except ValidationError as error:
        raise ValueError(_explained(error, argument)) from None
    finally:
        _is_explaining.reset(token)


class ExplainsErrors(ModelMetaclass):
    """Gives a call such as `Nodes(...)` the same errors as a dict of those settings gets."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # pydantic calls some classes itself, for nested settings, and then adds where they are to the error.
        with nullcontext() if _is_explaining.get() else explaining(cls.__name__):
            return super().__call__(*args, **kwargs)


def _explained(error: ValidationError, argument: str) -> str:
    """One reason for each setting that is wrong."""
    # A dict for an argument that may also be a boolean was meant as settings.
    faults = [
        fault
        for fault in error.errors()
        if fault["type"] != "bool_type" or not isinstance(fault["input"], dict)
    ]
    messages: dict[str, list[str]] = {}
    given: dict[str, Any] = {}
    for fault in faults or error.errors():
        # Where an argument may be one of several types, pydantic adds each type's name to its place.
        names = [str(part) for part in fault["loc"] if not _TYPE_NAME.fullmatch(str(part))]
        setting = ".".join([argument, *names])
        if is_pyg_transform(fault["input"]):
            return str(pyg_transform_error(setting))
        if callable(fault["input"]) and fault["type"] == "string_type":
            return f"{setting} is a function. {FUNCTION_AS_EXPRESSION}"
        is_empty = fault["type"] == "too_short" and not fault["input"]
        messages.setdefault(setting, []).append("it is empty" if is_empty else fault["msg"])
        given[setting] = fault["input"]
    return "; ".join(f"{name}: {_one_reason(name, given[name], messages[name])}" for name in messages)


def _one_reason(setting: str, given: Any, messages: list[str]) -> str:
    """Joins what pydantic says of each type that a setting may have."""
    for message in messages:
        if not message.startswith(_SHOULD_BE):  # It is one of our own checks, which says the most.
            return message.removeprefix("Value error, ")
    wanted = (message.removeprefix(_SHOULD_BE).partition(", unable")[0] for message in messages)
    reason = "it must be " + " or ".join(dict.fromkeys(wanted))
    if setting in _MAIN_KEYS and type(given) in (str, int):
        return f"{reason}. Write {setting}={as_typed({_MAIN_KEYS[setting]: given})}"
    return f"{reason}. {_HINTS[setting]}" if setting in _HINTS else reason
