"""Turns a config with a `_target_` into something to call, and checks its keys."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from jaggraph.core import did_you_mean

# `func` is the class or function that `_target_` names, and `keywords` are the config's other keys.
Factory: TypeAlias = "partial[Any]"


def factory(config: Any, group: str) -> Factory:
    """Returns the `_target_` of `config` with its arguments. `group` names the config in errors.

    Hydra does not make the call, as it would wrap the target's errors in its own.
    """
    if not config.get("_target_"):
        raise ValueError(f"{group}._target_ is not set. Name a class, as in my_package.MyClass.")
    try:
        make: Factory = instantiate(config, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ValueError(f"{group}: {error}") from None
    return make


def check_keys(group: str, keys: Iterable[str], target: Callable[..., Any]) -> None:
    """Raises if `target` has no parameter for one of `keys`. Hydra's own, such as `_target_`, pass."""
    parameters = inspect.signature(target).parameters
    takes_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any_key:
        return
    for key in keys:
        if key not in parameters and not key.startswith("_"):
            raise ValueError(f'{group}: unknown key "{key}". {did_you_mean(key, parameters)}')
