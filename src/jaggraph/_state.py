"""Opens the states that earlier releases saved.

State 1 is of release 0.1, state 2 of 0.2, and state 3 of 0.3. All three differ from today's in these ways:

- Some expressions had another meaning, which `_respelling.py` keeps.
- They have no marks by which to see that a file's rows have moved.
- The order of the features is only among the hyperparameters.
- Every row group was read from front to back, sorted or not.

States 1 and 2 also differ in these:

- They follow order version 1 or 2. That counts as a change of layout, like another number of ranks: the old
  plan says which events remain, and what follows them comes in today's order.
- A fraction took one row out of every run of rows, numbered through all files. Such a run keeps those rows.
- The order of the named groups is only among the hyperparameters.
- They do not say whether there was an `augment`, or what the weights were fitted on.

Refuses a checkpoint whose model got the same features in another order.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import describe_files
from jaggraph._errors import DataError
from jaggraph._files.secrets import without_secrets
from jaggraph._hashing import Integers, scrambled
from jaggraph._order.plans import Rules, Window
from jaggraph._settings.options import SPLITS
from jaggraph._settings.recipe import Recipe

STATE_VERSION = 4
ORDER_VERSION = 3
SPREAD_TERM = "the row groups that are spread"


@dataclass(frozen=True)
class _FirstWindow(Window):
    """A window as order version 1 shuffled it."""

    separates_passes: ClassVar[bool] = False
    packs_spare: ClassVar[bool] = False


def rules_of(order_version: int, seed: int, cut_short: bool) -> Rules:
    """The rules by which a saved run planned its epoch. They serve only to find the events that it left."""
    if order_version == 1:
        return Rules(seed, cut_short, rotate=False, lane_per_file=False, window_type=_FirstWindow)
    return Rules(seed, cut_short)


def tells_spare(order_version: int, budget: int | None) -> bool:
    """Whether a saved run's plan shows the events that it would have left out."""
    return order_version > 1 or not budget


def is_handed_over(order_versions: Sequence[int]) -> bool:
    """Whether runs of those versions, in turn, hand over a whole stream. Version 2 took over one epoch."""
    return len(order_versions) < 2 or order_versions[1] > 2


def loader_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a loader's state, in today's version."""
    state, version = copy.deepcopy(dict(saved)), saved.get("version")
    if version not in range(1, STATE_VERSION + 1):
        raise DataError(
            f"the saved state has format version {version}, but this jaggraph reads versions up to "
            f"{STATE_VERSION}. Upgrade jaggraph."
        )
    if saved["version"] < 3:
        state = _loader_state_3(state)
    if saved["version"] < 4:
        state.get("order", {})[SPREAD_TERM] = []
        state["layouts"] = [layout | {"spread": []} for layout in state.get("layouts", [])]
    return state | {"version": STATE_VERSION}


def _loader_state_3(state: dict[str, Any]) -> dict[str, Any]:
    order, earlier = state.get("order", {}), state.pop("earlier", {"layouts": []})
    order |= {"the order version": state.pop("order_version", 1), "fixed_shapes": False}
    shared = {
        "shuffle_buffer": order.get("shuffle_buffer"),
        "order_version": order["the order version"],
        "cut_short": False,
    }
    layouts = [
        {"world": world, "batch_size": batch_size, "epoch": earlier["epoch"], "stop": stop} | shared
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
    return state | {"layouts": layouts, "held_out": {"files": [], "numbered": numbered}}


def module_state(saved: Mapping[str, Any], hparams: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a data module's state, in today's version. `hparams` are the checkpoint's, if known.

    That of an old release has `"old settings"` in place of `"features"` and `"respellings"`, which the data
    module finds from them.
    """
    state = loader_state(saved)
    if saved["version"] < 3:
        state = _module_state_3(state, hparams)
    if saved["version"] < 4:
        state["old settings"] = dict(hparams)
        state["held_out"].setdefault("train", _scrubbed(hparams.get("train")))
    return state


def _module_state_3(state: dict[str, Any], hparams: Mapping[str, Any]) -> dict[str, Any]:
    order, numbered = state.get("order", {}), state["held_out"]["numbered"]
    groups = next((list(hparams[split]) for split in SPLITS if isinstance(hparams.get(split), Mapping)), [])
    train = _scrubbed(hparams.get("train"))
    numbered |= {"train": train, "groups": groups}
    if numbered["fractions"] is None and hparams:
        given = [hparams.get(split) for split in ("val", "test")]
        numbered["fractions"] = [each if isinstance(each, float) else 0 for each in given]
    if "reweight" in state["statistics"]:
        names = {"the files": "files", "mix": "mix", "cut": "cut", "the val and test fractions": "fractions"}
        on = {new: order[old] for old, new in names.items() if old in order}
        if hparams and not on:
            on["source"] = train
        state["statistics"]["reweight"] |= {"on": on, "train": train}
    return state | {"groups": groups, "augment": False, "stepped": False, "opening": False}


def stored_state(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """The data module's state in a checkpoint, whatever its class was called.

    A subclass may have put it into a dict of its own.
    """
    outer = [each for each in checkpoint.values() if isinstance(each, dict)]
    inner = [each for state in outer for each in state.values() if isinstance(each, dict)]
    states = (each for each in outer + inner if each.keys() >= {"version", "transform", "statistics"})
    return next(states, None)


def saved_state(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """`stored_state` in today's version."""
    state = stored_state(checkpoint)
    return state and module_state(state, checkpoint.get("datamodule_hyper_parameters", {}))


def _scrubbed(source: Any) -> Any:
    """A saved source, less the credentials that those releases left in some URLs."""
    if isinstance(source, Mapping):
        return {name: _scrubbed(each) for name, each in source.items()}
    if isinstance(source, list):
        return [_scrubbed(each) for each in source]
    return source and without_secrets(source)


def numbered_files(numbered: Mapping[str, Any], dataset: Dataset) -> dict[int, int]:
    """The files of `dataset` that an old run had, each with the number that its first row had then.

    The state has only a checksum of them all. So this finds them if they still follow one another, whatever
    was added before and after, and whatever the order of the named groups. Otherwise it finds none.
    """
    if numbered["train"] == [] and [reader.reads_array for reader in dataset.readers] == [True]:
        return {0: 0}  # Nothing tells whether an array is the old one with more rows.
    saved, names = numbered["groups"], dataset.names
    groups = [saved.index(names[n]) if names[n] in saved else n + len(saved) for n in dataset.file_group]
    files = sorted(range(len(groups)), key=groups.__getitem__)
    count = int(re.findall(r"in (\d+) file", numbered["files"])[0]) if numbered["files"] else len(files)
    for first in range(len(files) - count + 1):
        own = files[first : first + count]
        readers = [dataset.readers[file] for file in own]
        numbers = [
            groups[file] if groups[file] < len(saved) else groups[file] - groups[own[0]] for file in own
        ]
        if numbered["files"] in (None, describe_files(readers, numbers)):
            return dict(
                zip(own, accumulate((int(each.rows.sum()) for each in readers), initial=0), strict=False)
            )
    return {}


def numbered_split(entries: Integers, val: float, test: float) -> Integers:
    """Where states 1 and 2 put the rows of those numbers: 0 for val, 1 for train and 2 for test.

    `val` took one row out of every run of `1 / val` rows, and `test` did the same among those that were left.
    """
    before, after = _taken(entries, val, 0), _taken(entries + 1, val, 0)
    among = test / (1 - val)
    tested = _taken(entries + 1 - after, among, 1 << 62) > _taken(entries - before, among, 1 << 62)
    return np.where(after > before, 0, 1 + tested)


def _taken(rows: Integers, fraction: float, salt: int) -> Integers:
    """How many rows the fraction took below each of `rows`."""
    if not fraction:
        return np.zeros_like(rows)
    taken, among = Fraction(fraction).limit_denominator(1_000_000).as_integer_ratio()
    run = rows * taken // among
    start, stop = -(-run * among // taken), -(-(run + 1) * among // taken)
    return run + (start + scrambled(run + salt) % (stop - start) < rows)


Features = dict[str, list[str]]  # for each tensor that is given as a list, the text of its expressions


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
