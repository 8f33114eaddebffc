"""Decides the data module's arguments, from the config, the command line and a checkpoint."""

from copy import deepcopy
from typing import Any

from omegaconf import DictConfig, OmegaConf

from jaggraph._apps.train.overrides import is_typed, typed_values
from jaggraph.core import SPLITS, is_fraction

SettingsDict = dict[str, Any]  # Arguments by name, as a config or a checkpoint has them.

_PLACEHOLDER = "???"  # How a config marks a value that the user must give.
_FUNCTION_KEYS = ("transform", "augment", "graph_transform", "batch_transform")
_NEVER_SAVED_KEYS = ("_target_", "storage_options", "if_changed", *_FUNCTION_KEYS)
# These say how events are batched and fetched, and not what a model gets or which events it has seen.
_BATCHING_KEYS = (
    "batch_size",
    "drop_last",
    "node_budget",
    "fixed_shapes",
    "shuffle_buffer",
    "epoch_size",
    "mix",
    "separate_groups",
    "num_workers",
    "cache",
)


def from_config(config: DictConfig) -> SettingsDict:
    """Returns the arguments for a run that takes none from a checkpoint."""
    # These keys look like "data.train" or "data.train.files".
    unset_keys = OmegaConf.missing_keys(config.data)
    unset_sources = sorted(key for key in unset_keys if key.split(".")[1] in SPLITS)
    if unset_sources:
        flags = " ".join(f"{key}=FILES" for key in unset_sources)
        raise ValueError(f"{unset_sources[0]} is not set. Add {flags}: a file, folder, glob or URL.")
    settings: Any = OmegaConf.to_container(config.data, resolve=True, throw_on_missing=True)
    return _with_one_batch_limit(settings, chosen=typed_values(config, "data"))


def from_checkpoint(config: DictConfig, saved: SettingsDict) -> SettingsDict:
    """Returns a checkpoint's `saved` arguments, updated from the config and then from the command line."""
    taken = _taken_from_config(config)
    merged = OmegaConf.create(saved | taken)
    # In data.test='${data.train}', the files are the checkpoint's unless the config has others.
    with_saved_files = deepcopy(config)
    for split in (saved.keys() - taken.keys()).intersection(SPLITS):
        if not is_typed(f"data.{split}"):
            OmegaConf.update(with_saved_files.data, split, saved[split], merge=False, force_add=True)
    typed = typed_values(with_saved_files, "data")
    for key, value in typed.items():
        # A typed source replaces the saved one, where another typed dict adds to the saved one.
        OmegaConf.update(merged, key, value, merge=key not in SPLITS)
    settings: Any = OmegaConf.to_container(merged)
    return _with_one_batch_limit(settings, chosen=typed)


def _taken_from_config(config: DictConfig) -> SettingsDict:
    """Returns the config's settings that replace a checkpoint's.

    Those are its files, what is never saved, and a seed that the user chose. A data config that the command
    line names also says how events are batched.
    """
    configured: Any = OmegaConf.to_container(config.data, resolve=True)
    splits_with_files = [split for split in SPLITS if not is_fraction(configured.get(split))]
    taken = {}
    for key in (*splits_with_files, *_NEVER_SAVED_KEYS):
        value = configured.get(key)
        if value is not None and not _has_placeholder(value):
            taken[key] = value

    if is_typed("data"):
        batching = {key: configured[key] for key in _BATCHING_KEYS if configured.get(key) is not None}
        taken |= _with_one_batch_limit(batching, chosen=batching)

    # Unless the user sets it, data.seed is "${seed}".
    if is_typed("seed") or not OmegaConf.is_interpolation(config.data, "seed"):
        taken["seed"] = configured["seed"]
    return taken


def _has_placeholder(value: Any) -> bool:
    """Tells whether a setting is `???`, or has that inside, as a source that does not name its files does."""
    if isinstance(value, dict):
        return any(_has_placeholder(item) for item in value.values())
    return bool(value == _PLACEHOLDER)


def for_fine_tuning(config: DictConfig, saved: SettingsDict) -> SettingsDict:
    """Returns the arguments for `init_from`: those of a named data config, or else the checkpoint's."""
    if is_typed("data"):
        return from_config(config)

    inherited = {}
    for key, value in saved.items():
        # The checkpoint's other files are not the new run's, but that may hold out the same fractions.
        belongs_to_old_run = key in ("val", "test", "predict", "mix") and not is_fraction(value)
        if not belongs_to_old_run:
            inherited[key] = value
    inherited["seed"] = config.seed
    inherited.setdefault("val", config.data.val)
    return from_checkpoint(config, inherited)


def _with_one_batch_limit(settings: SettingsDict, chosen: SettingsDict) -> SettingsDict:
    """Returns `settings` with `batch_size` or `node_budget` unset, if `chosen` sets only the other."""
    if chosen.get("batch_size") is not None and "node_budget" not in chosen:
        return settings | {"node_budget": None}
    if chosen.get("node_budget") is not None and "batch_size" not in chosen:
        return settings | {"batch_size": None}
    return settings


def has_edge_labels(settings: SettingsDict) -> bool:
    """Tells whether any relation has the tensor `edge_label`.

    The recipe cannot tell: this is asked of edges that are about to be dropped, and those need not parse.
    For example, they may have no `k` although the model pads.
    """
    extras = _dicts_under(settings.get("edges"), "extra")
    return any(extra.get("edge_label") is not None for extra in extras)


def without_target(settings: SettingsDict) -> SettingsDict:
    """Returns a copy of `settings` for files that may have no labels: it has no target and no weight."""
    settings = deepcopy(settings)
    settings["reweight"] = None

    if event := settings.get("event"):
        event.pop("y", None)
        event.pop("weight", None)
    for node_tensors in _dicts_under(settings.get("nodes"), "extra"):
        node_tensors.pop("y", None)
    for edge_tensors in _dicts_under(settings.get("edges"), "extra"):
        edge_tensors.pop("edge_label", None)

    # A rule for a tensor that is gone would be an error.
    for padding_values in _dicts_under(settings.get("pad"), "value"):
        padding_values.pop("y", None)
    for key in ("standardize", "missing"):
        rules = settings.get(key)
        if isinstance(rules, dict):
            settings[key] = {name: rule for name, rule in rules.items() if not _is_target_or_weight(name)}
    standardized = settings.get("standardize")
    if isinstance(standardized, str):
        standardized = [standardized]
    if isinstance(standardized, list):
        settings["standardize"] = [name for name in standardized if name != "y"]
    return settings


def _is_target_or_weight(tensor_name: str) -> bool:
    """The name may have that of a collection or relation in front, as in `"jet.y"`."""
    return tensor_name.split(".")[-1] in ("y", "edge_label", "weight")


def _dicts_under(setting: Any, field: str) -> list[SettingsDict]:
    """Returns the dicts that `nodes`, `edges` or `pad` has under `field`, directly or for each name.

    For the field `"extra"`, both `{"extra": d}` and `{"jet": {"extra": d}}` give `[d]`.
    """
    if not isinstance(setting, dict):  # It is unset, or a short form such as pad=100.
        return []
    named = [value for value in setting.values() if isinstance(value, dict)]
    return [owner[field] for owner in [setting, *named] if isinstance(owner.get(field), dict)]
