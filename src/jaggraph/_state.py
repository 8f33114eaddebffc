"""What a checkpoint stores of a data module or a loader, and how those of earlier releases are opened.

A state is plain values, so that it loads with `weights_only=True`. Lightning keeps the position beside it.

State 1 is of release 0.1, state 2 of 0.2, and state 3 of 0.3. All three differ from today's in these ways:

- The settings of the order have English phrases as their keys.
- Some expressions had another meaning, which `_respelling.py` keeps.
- They have no marks by which to see that a file's rows have moved.
- The order of the features is only among the hyperparameters.
- Every row group was read from front to back, sorted or not.
- Their only function of a batch was an `augment` for training, and they had no `drop_last`.

States 1 and 2 also differ in these:

- They follow order version 1 or 2. That counts as a change like another number of ranks: the old plan says
  which events remain, and what follows them comes in today's order.
- A fraction took one row out of every run of rows, numbered through all files. Such a run keeps those rows.
- The order of the named groups is only among the hyperparameters.
- They do not say whether there was an `augment`, or what the weights were fitted on.
"""

import copy
from collections.abc import Mapping
from typing import Any, TypedDict, cast

from jaggraph._errors import DataError
from jaggraph._files.location import Location
from jaggraph._settings.options import SPLITS
from jaggraph._settings.recipe import Recipe

STATE_VERSION = 4

Features = dict[str, list[str]]  # for each tensor that is given as a list, the text of its expressions


class OrderState(TypedDict, total=False):
    """What the order of training events depends on.

    Attributes:
        order: From `OrderSettings.saved`.
        layouts: The earlier runs whose epoch or stream this one carries on. Each has the settings of
            `DIVISION`, and the `epoch` and the batch `stop` before which it stopped.
    """

    order: dict[str, Any]
    layouts: list[dict[str, Any]]


class LoaderState(OrderState, total=False):
    """The state of a loader that is used without a Trainer.

    Attributes:
        epoch, batch: Where the next iteration starts.
        held_out: From `HeldOut`, if `val` or `test` is a fraction.
    """

    version: int
    epoch: int
    batch: int
    held_out: dict[str, Any]


class ModuleState(OrderState, total=False):
    """The state of a data module. It has the `OrderState` and the last three only once it has trained.

    Attributes:
        transform: Whether there was one. No function is ever saved.
        functions: For `augment`, `graph_transform` and `batch_transform`, the splits that had one.
        statistics: Those of `standardize` and `reweight`: see `_splits/statistics.py`.
        groups: The named groups, in the order in which `group()` numbers them.
        held_out: From `HeldOut`: the files that were trained on, and which of their rows were not.
        types: The `KnownTypes` of the columns and tensors, with which `to_batch` needs no file.
        features: To see that the model still gets its features in the same order.
        respellings: For a model of an old release, each `[argument, old text, new text]`.
        old_settings: A state of an old release has its hyperparameters here, in place of the last two, until
            `with_meanings` has found those.
        length: The number of batches in an epoch.
        stepped, opening: From `TrainerHost.moment`.
    """

    version: int
    transform: bool
    functions: dict[str, list[str]]
    statistics: dict[str, dict[str, Any]]
    groups: list[str]
    held_out: dict[str, Any]
    types: Any
    features: Features
    respellings: list[list[str]] | None
    old_settings: dict[str, Any]
    length: int
    stepped: bool
    opening: bool


def stored_state(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """The data module's state in a checkpoint, whatever its class was called.

    A subclass may have put it into a dict of its own.
    """
    outer = [value for value in checkpoint.values() if isinstance(value, dict)]
    inner = [value for container in outer for value in container.values() if isinstance(value, dict)]
    for candidate in outer + inner:
        if candidate.keys() >= {"version", "transform", "statistics"}:
            return candidate
    return None


def saved_state(checkpoint: Mapping[str, Any]) -> ModuleState | None:
    """`stored_state` in today's version."""
    state = stored_state(checkpoint)
    if state is None:
        return None
    return module_state(state, checkpoint.get("datamodule_hyper_parameters", {}))


# The order of the features


def features_of(recipe: Recipe) -> Features:
    features = {}
    for output in recipe.outputs():
        if output.matrix and output.expressions:
            argument = output.expressions[0].argument.rpartition("[")[0]
            features[argument] = ["".join(expression.text.split()) for expression in output.expressions]
    return features


def refuse_moved(trained: Mapping[str, list[str]], now: Features) -> None:
    """Other expressions may take a feature's place, as when new files have other names for it."""
    for argument in trained.keys() & now.keys():
        if len(trained[argument]) != len(now[argument]):
            continue
        changes = [
            (old, new) for old, new in zip(trained[argument], now[argument], strict=True) if old != new
        ]
        if moved := {old for old, _ in changes} & {new for _, new in changes}:
            raise ValueError(
                f'{argument}: "{min(moved)}" has moved. The checkpoint was trained on '
                f"[{', '.join(trained[argument])}], so its weights and its scaling would get other values "
                f"from [{', '.join(now[argument])}]. Restore the order. To swap features on purpose, give "
                "them new names in define."
            )


# Migrations


def loader_state(saved: Mapping[str, Any]) -> LoaderState:
    """A copy of a loader's state, in today's version."""
    return cast(LoaderState, _migrated(saved))


def module_state(saved: Mapping[str, Any], hparams: Mapping[str, Any]) -> ModuleState:
    """A copy of a data module's state, in today's version. `hparams` are the checkpoint's, if known."""
    state = _migrated(saved)
    if saved["version"] < 3:
        _module_to_3(state, hparams)
    if saved["version"] < 4:
        state["old_settings"] = dict(hparams)
        state["functions"] = {"augment": ["train"]} if state.pop("augment") else {}
        state["held_out"].setdefault("train", _scrubbed(hparams.get("train")))
    return cast(ModuleState, state)


def _migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The steps that are the same for a loader and for a data module."""
    version = saved.get("version")
    if version not in range(1, STATE_VERSION + 1):
        raise DataError(
            f"the saved state has format version {version}, but this jaggraph reads versions up to "
            f"{STATE_VERSION}. Upgrade jaggraph."
        )
    state = copy.deepcopy(dict(saved))
    if saved["version"] < 3:
        _order_to_3(state)
    if saved["version"] < 4:
        _order_to_4(state)
    state["version"] = STATE_VERSION
    return state


def _order_to_3(state: dict[str, Any]) -> None:
    order = state.get("order", {})
    order_version = state.pop("order_version", 1)
    order["the order version"] = order_version
    order["fixed_shapes"] = False

    earlier = state.pop("earlier", {"layouts": []})
    state["layouts"] = [
        {
            "world": world,
            "batch_size": batch_size,
            "shuffle_buffer": order.get("shuffle_buffer"),
            "order_version": order_version,
            "cut_short": False,
            "epoch": earlier["epoch"],
            "stop": stop,
        }
        for world, batch_size, stop in earlier["layouts"]
    ]

    # What a state does not tell is taken to be as it is now.
    numbered: dict[str, Any] = {
        "files": order.get("the files"),
        "train": None,
        "groups": [],
        "fractions": None,
    }
    if "the val and test fractions" in order:
        numbered["fractions"] = order["the val and test fractions"] or [0, 0]
    state["held_out"] = {"files": [], "numbered": numbered}


_OLD_ORDER_KEYS = {
    "the files": "files",
    "the world size": "world",
    "the order version": "order_version",
    "cut short": "cut_short",
    "the events that pass": "num_events",
    "the val and test fractions": "fractions",
    "the weights drawn by": "drawn_by",
    "pad.bucket": "bucketed",
    "the nodes kept": "node_selection",
}

_NEW_IN_4: dict[str, Any] = {"spread": [], "drop_last": False}


def _order_to_4(state: dict[str, Any]) -> None:
    if "order" in state:
        state["order"] = {_OLD_ORDER_KEYS.get(key, key): value for key, value in state["order"].items()}
        state["order"] |= _NEW_IN_4
    state["layouts"] = [layout | _NEW_IN_4 for layout in state.get("layouts", [])]


def _module_to_3(state: dict[str, Any], hparams: Mapping[str, Any]) -> None:
    """The state's `order` has today's keys already."""
    sources = [hparams.get(split) for split in SPLITS]
    groups = next((list(source) for source in sources if isinstance(source, Mapping)), [])
    train = _scrubbed(hparams.get("train"))

    numbered = state["held_out"]["numbered"]
    numbered["train"] = train
    numbered["groups"] = groups
    if numbered["fractions"] is None and hparams:
        numbered["fractions"] = [
            hparams[name] if isinstance(hparams.get(name), float) else 0 for name in ("val", "test")
        ]

    if "reweight" in state["statistics"]:
        order = state.get("order", {})
        fitted_on = {name: order[name] for name in ("files", "mix", "cut", "fractions") if name in order}
        if hparams and not fitted_on:
            fitted_on["source"] = train
        state["statistics"]["reweight"] |= {"on": fitted_on, "train": train}

    state |= {"groups": groups, "augment": False, "stepped": False, "opening": False}


def _scrubbed(source: Any) -> Any:
    """A saved source, less the credentials that those releases left in some URLs."""
    if isinstance(source, Mapping):
        return {name: _scrubbed(items) for name, items in source.items()}
    if isinstance(source, list):
        return [_scrubbed(item) for item in source]
    return str(Location(source)) if source else source
