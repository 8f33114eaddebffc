"""Tells what the user typed on the command line.

In the composed config, a typed value looks like a default. But only a typed one may replace a checkpoint's.
"""

import re
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf


def is_typed(key: str) -> bool:
    """Tells whether the command line sets just that key or group. `data.val=0` does not set `data`."""
    return any(argument.lstrip("+").startswith(f"{key}=") for argument in _typed_arguments())


def added_top_level_keys() -> list[str]:
    """Returns the keys that the command line adds outside any group, as `+lr=0.1` adds `"lr"`."""
    matches = (re.match(r"\+(\w+)=", argument) for argument in _typed_arguments())
    return [match[1] for match in matches if match]


def typed_values(config: DictConfig, group: str) -> dict[str, Any]:
    """Returns the values that the command line sets under `group`, with `None` where it deletes one.

    For the group `"data"`, `data.nodes.limit=5 ~data.cut` gives `{"nodes.limit": 5, "cut": None}`.
    """
    values: dict[str, Any] = {}
    for override in OverridesParser.create().parse_overrides(_typed_arguments()):
        prefix, _, key = override.key_or_group.partition(".")
        if prefix != group or not key:
            continue
        if override.is_delete():
            values[key] = None
        else:
            values[key] = _resolved(override.value(), config)
    return values


def chosen_option(group: str) -> str | None:
    """Returns the option in force for a config group, such as `"jets"` for `"data"`, typed or not."""
    option: str | None = HydraConfig.get().runtime.choices.get(group)
    return option


def _typed_arguments() -> Any:
    """Returns the list of this job's overrides, with any `${...}` still in them."""
    return OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False)


def _resolved(value: Any, config: DictConfig) -> Any:
    """Returns `value` with each `${...}` looked up in `config`."""
    # OmegaConf resolves only what is inside a container.
    container = OmegaConf.create([value], parent=config)
    items: Any = OmegaConf.to_container(container, resolve=True)
    return items[0]
