"""Decides the data module's arguments, from the config, the command line and a checkpoint."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

Settings = dict[str, Any]

SPLITS = ("train", "val", "test", "predict")
_NEVER_SAVED = ("_target_", "storage_options", "transform", "augment")


def overrides(config: DictConfig, group: str) -> Settings:
    """The values that the command line sets under `group`, by dotted key; `None` where it deletes one."""
    found = {}
    for override in OverridesParser.create().parse_overrides(list(HydraConfig.get().overrides.task)):
        prefix, _, key = override.key_or_group.partition(".")
        if prefix == group and key:
            value = None if override.is_delete() else override.value()
            found[key] = OmegaConf.to_container(OmegaConf.create([value], parent=config), resolve=True)[0]  # type: ignore[index]
    return found


def from_config(config: DictConfig) -> Settings:
    """The arguments for a new model."""
    if OmegaConf.is_missing(config.data, "train"):
        raise ValueError("data.train is not set. Add data.train=FILES: a file, folder, glob or URL.")
    settings: Any = OmegaConf.to_container(config.data, resolve=True, throw_on_missing=True)
    return _with_one_size(settings, overrides(config, "data"))


def from_checkpoint(config: DictConfig, saved: Settings) -> Settings:
    """The `saved` arguments, then the config's files and what is never saved, then the command line."""
    composed: Any = OmegaConf.to_container(config.data, resolve=True)
    files = {key: composed.get(key) for key in SPLITS if not is_fraction(composed.get(key))}
    unsaved = {key: composed.get(key) for key in _NEVER_SAVED}
    given = {key: value for key, value in (files | unsaved).items() if value not in (None, "???")}
    settings, typed = OmegaConf.create(saved | given), overrides(config, "data")
    for key, value in typed.items():
        OmegaConf.update(settings, key, value, merge=key not in SPLITS)
    result: Any = OmegaConf.to_container(settings)
    return _with_one_size(result, typed)


def is_fraction(source: Any) -> bool:
    return isinstance(source, float | int)


def collections(settings: Settings) -> Iterator[tuple[str | None, Settings]]:
    """Each collection of nodes with its name, which is `None` for a sole unnamed one."""
    nodes = {key: value for key, value in (settings.get("nodes") or {}).items() if value is not None}
    if "extra" not in nodes and all(isinstance(value, dict) for value in nodes.values()):
        yield from nodes.items()
    else:
        yield None, settings["nodes"]


def _edge_tensors(settings: Settings) -> list[Settings]:
    """The `extra` of each relation."""
    edges = settings.get("edges") or {}
    relations = [edges, *(each for each in edges.values() if isinstance(each, dict))]
    return [each["extra"] for each in relations if isinstance(each.get("extra"), dict)]


def has_edge_labels(settings: Settings) -> bool:
    return any(extra.get("edge_label") is not None for extra in _edge_tensors(settings))


def without_target(settings: Settings) -> Settings:
    """`settings` for files that may have no labels."""
    settings = deepcopy(settings) | {"reweight": None}
    pad = settings.get("pad") or {}
    holders = [settings.get("event"), pad.get("value")]
    for name, nodes in collections(settings):
        holders += [nodes.get("extra"), (pad.get(name) or {}).get("value")]
    for holder in holders:
        if isinstance(holder, dict):
            holder.pop("y", None)
    for extra in _edge_tensors(settings):
        extra.pop("edge_label", None)
    if settings.get("event"):
        settings["event"].pop("weight", None)
    return settings


def _with_one_size(settings: Settings, typed: Settings) -> Settings:
    """Setting `batch_size` or `node_budget` on the command line unsets the other."""
    for chosen, other in (("batch_size", "node_budget"), ("node_budget", "batch_size")):
        if typed.get(chosen) is not None and other not in typed:
            settings[other] = None
    return settings
