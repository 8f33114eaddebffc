"""Tells, before any data is read, whether what the user gave as a function can be called as one."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def check_function(argument: str, function: Any, of: str) -> None:
    """Raises unless it can be called with one argument. `of` says what that is."""
    if not callable(function):
        raise ValueError(
            f"{argument} must be a function of {of}, not this {type(function).__name__}. In Hydra, give it "
            "_target_, and for a function that is no class also _partial_: true."
        )
    if isinstance(function, type) and issubclass(function, _pyg_transform_classes()):
        raise ValueError(f"{argument} is a class. Pass an instance, as in {function.__name__}(...).")
    if not takes(function, 1):
        raise ValueError(
            f"{argument} must be a function of {of}, but its parameters are {inspect.signature(function)}. "
            "Give the others their values with functools.partial."
        )


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with so many arguments, as far as its signature tells."""
    # A `torch.nn.Module` takes anything, and passes it on.
    is_module = hasattr(function, "forward") and hasattr(function, "state_dict")
    try:
        signature = inspect.signature(function.forward if is_module else function, follow_wrapped=False)  # type: ignore[attr-defined]
    except ValueError:  # Some functions that are written in C have none.
        return True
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
