"""Tells, before any data is read, whether what the user gave as a function can be called as one."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def check_function(argument: str, function: Any, of: str) -> None:
    """Raises unless it can be called with one argument. `of` says what that is."""
    if not callable(function):
        raise ValueError(
            f"{argument} must be a function of {of}, not this {type(function).__name__}. In a Hydra config, "
            "name it by _target_, and unless it is a class, add _partial_: true."
        )
    if isinstance(function, type) and issubclass(function, _pyg_transform_classes()):
        raise ValueError(f"{argument} is a class. Pass an instance, as in {function.__name__}(...).")
    if not _takes(_signature(function, follow_wrapped=False), 1):
        raise ValueError(
            f"{argument} must be a function of {of}, but its parameters are {inspect.signature(function)}. "
            "Give the others their values with functools.partial."
        )


def wants_two(function: Callable[..., Any]) -> bool:
    """Whether it has a second parameter that is ours to fill. `sigma=0.1` is not, but `generator=None` is."""
    # A decorator such as `torch.no_grad()` takes anything, and passes it on.
    outer = _signature(function, follow_wrapped=False)
    inner = _signature(function, follow_wrapped=True)
    if not _takes(outer, 2):
        return False
    if not (_takes(outer, 1) and _takes(inner, 1)):
        return True
    if not _takes(inner, 2):
        return False
    second = list(inner.parameters.values())[:2][-1]  # which may be `*args`
    return second.default is second.empty or second.default is None


def _signature(function: Any, follow_wrapped: bool) -> inspect.Signature:
    # A `torch.nn.Module` takes anything, and passes it on.
    is_module = hasattr(function, "forward") and hasattr(function, "state_dict")
    try:
        return inspect.signature(function.forward if is_module else function, follow_wrapped=follow_wrapped)
    except ValueError:  # Some functions that are written in C have none.
        return inspect.signature(lambda *anything: None)


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _pyg_transform_classes() -> tuple[type, ...]:
    """If PyG has not been imported, nothing is a transform of it. So this never waits."""
    transforms = sys.modules.get("torch_geometric.transforms")
    return () if transforms is None else (transforms.BaseTransform,)


def is_pyg_transform(value: Any) -> bool:
    return isinstance(value, _pyg_transform_classes())


def pyg_transform_error(argument: str) -> ValueError:
    return ValueError(
        f"{argument} is a PyG transform, which is a function of one graph. Pass it as graph_transform, which "
        "runs on each graph once its edges are built."
    )
