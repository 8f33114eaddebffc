"""Decides the data module's arguments, from the config, the command line and a checkpoint."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from jaggraph._settings.options import SPLITS, is_fraction
from jaggraph._settings.public import plain
from jaggraph._settings.source import listed

Settings = dict[str, Any]

_NEVER_SAVED = ("_target_", "storage_options", "transform", "augment", "if_changed")
_WHAT = (
    "nodes",
    "event",
    "define",
    "explode",
    "cut",
    "edges",
    "pad",
    "missing",
    "standardize",
    "reweight",
    "columns",
)
# These say how events are batched and fetched, and not what a model gets or which events it has seen.
_HOW = (
    "batch_size",
    "node_budget",
    "fixed_shapes",
    "shuffle_buffer",
    "epoch_size",
    "mix",
    "separate_groups",
    "num_workers",
    "cache",
)


def _typed() -> Any:
    """The command line's overrides, with any `${...}` still in them."""
    return OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False)


def overrides(config: DictConfig, group: str) -> Settings:
    """The values that the command line sets under `group`, by dotted key; `None` where it deletes one."""
    found = {}
    for override in OverridesParser.create().parse_overrides(_typed()):
        prefix, _, key = override.key_or_group.partition(".")
        if prefix == group and key:
            value = None if override.is_delete() else override.value()
            found[key] = OmegaConf.to_container(OmegaConf.create([value], parent=config), resolve=True)[0]  # type: ignore[index]
    return found


def is_typed(key: str) -> bool:
    """Whether the command line sets that key or group."""
    return any(each.lstrip("+").startswith(f"{key}=") for each in _typed())


def from_config(config: DictConfig) -> Settings:
    """The arguments for a new model."""
    if gaps := sorted(key for key in OmegaConf.missing_keys(config.data) if key.split(".")[1] in SPLITS):
        flags = " ".join(f"{key}=FILES" for key in gaps)
        raise ValueError(f"{gaps[0]} is not set. Add {flags}: a file, folder, glob or URL.")
    settings: Any = OmegaConf.to_container(config.data, resolve=True, throw_on_missing=True)
    return _with_one_size(settings, overrides(config, "data"))


def from_checkpoint(config: DictConfig, saved: Settings) -> Settings:
    """The `saved` arguments, then the config's files and what is never saved, then the command line.

    A data config that the command line names also says how events are batched.
    """
    composed: Any = OmegaConf.to_container(config.data, resolve=True)
    keys = [*(key for key in SPLITS if not is_fraction(composed.get(key))), *_NEVER_SAVED]
    given = {
        key: composed[key] for key in keys if composed.get(key) is not None and not _has_gap(composed[key])
    }
    if is_typed("data"):
        given |= {key: composed[key] for key in _HOW if composed.get(key) is not None}
        given = _with_one_size(given, given)
    if is_typed("seed") or not OmegaConf.is_interpolation(config.data, "seed"):
        given["seed"] = composed["seed"]
    settings, typed = OmegaConf.create(saved | given), overrides(config, "data")
    for key, value in typed.items():
        OmegaConf.update(settings, key, value, merge=key not in SPLITS)
    result: Any = OmegaConf.to_container(settings)
    return _with_one_size(result, typed)


def _has_gap(value: Any) -> bool:
    """Whether a setting is `???`, or has that inside, as a source that does not name its files does."""
    return any(map(_has_gap, value.values())) if isinstance(value, dict) else bool(value == "???")


def refuse_edits(edited: Settings, used: Settings, saved_model: Settings) -> None:
    """Raises if a data config asks for other tensors or events than the checkpoint's `used` settings give."""
    new: Any
    old: Any
    for key in _WHAT:
        new, old = (_set_only(plain(each.get(key))) for each in (edited, used))
        if key == "missing":
            new, old = ("raise" if each is None else each for each in (new, old))
        elif key == "edges" and old is None and saved_model.get("network") not in (None, "edgeconv"):
            continue  # the model had no use for them
        elif key == "pad" and old is not None and not is_typed("model"):
            new = old | (new or {})  # the model's config, which is not named now, may have added to it
        if new != old and repr(new) != repr(old):  # NaN differs from itself
            raise _edited(key, new, old)
    for key in ("val", "test"):
        new, old = (each.get(key) for each in (edited, used))
        # The default of val gives way to the checkpoint's files.
        if is_fraction(new) and (float(new) != float(old) if is_fraction(old) else key == "test"):
            raise _edited(key, new, old)


def refuse_deletions(edited: Settings, used: Settings) -> None:
    """Raises if training would go on with a setting that the data config does not have, or no longer has."""
    sized = edited.get("batch_size") or edited.get("node_budget")
    for key in (
        "test",
        "shuffle_buffer",
        "epoch_size",
        "mix",
        *(() if sized else ("batch_size", "node_budget")),
    ):
        if (
            edited.get(key) is None
            and used.get(key) is not None
            and (key != "test" or is_fraction(used[key]))
        ):
            raise _edited(key, "unset", used[key])


def _set_only(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _set_only(each) for key, each in value.items() if each is not None}


def _edited(key: str, new: Any, old: Any) -> ValueError:
    return ValueError(
        f"data.{key} is {new} in the data config, but the checkpoint was trained with {old}. To keep the "
        f"checkpoint's, leave out data=, or undo the edit. To use another on purpose, also give it on the "
        f"command line, as data.{key}=... or a key below it."
    )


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
    for key in ("standardize", "missing"):
        if isinstance(given := settings.get(key), dict):
            settings[key] = {
                name: each
                for name, each in given.items()
                if name.split(".")[-1] not in ("y", "edge_label", "weight")
            }
    if isinstance(given := settings.get("standardize"), str | list):
        settings["standardize"] = [name for name in listed(given) if name != "y"]
    return settings


def _with_one_size(settings: Settings, typed: Settings) -> Settings:
    """Setting `batch_size` or `node_budget` on the command line unsets the other."""
    for chosen, other in (("batch_size", "node_budget"), ("node_budget", "batch_size")):
        if typed.get(chosen) is not None and other not in typed:
            settings[other] = None
    return settings
