"""Turns a config with a `_target_` into something to call, and checks its keys."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from jaggraph._errors import did_you_mean


def factory(config: Any, group: str) -> Any:
    """The `_target_` of `config` as a `partial`, so that its own errors are not wrapped in Hydra's."""
    if not config.get("_target_"):
        raise ValueError(f"{group}._target_ is not set. Name a class, as in my_package.MyClass.")
    try:
        return instantiate(config, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ValueError(f"{group}: {error}") from None


def check_keys(group: str, keys: Iterable[str], target: Callable[..., Any]) -> None:
    known = inspect.signature(target).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return
    for key in keys:
        if key not in known and not key.startswith("_"):
            raise ValueError(f'{group}: unknown key "{key}". {did_you_mean(key, known)}')
