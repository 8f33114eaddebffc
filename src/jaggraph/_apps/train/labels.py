"""Finds the number of classes. Files are sorted by class, so every label is read."""

from typing import Any

import torch

from jaggraph import DataError, EventDataModule
from jaggraph._apps.train.settings import Settings, collections, has_edge_labels
from jaggraph._settings.options import is_fraction

_UNLABELLED = -1
# Many sparse labels are a sample of a vocabulary, such as a shop's items. A few are codes, such as PDG ids.
_FEWEST_WORDS, _LARGEST_WORD = 200, 100_000
_KEPT = (
    "train",
    "explode",
    "define",
    "cut",
    "storage_options",
    "transform",
    "columns",
    "num_workers",
)
_RENUMBER = 'Number the classes from 0, with an expression such as "code(abs(pdg_id), [11, 13, 22])"'


def count_classes(arguments: Settings, per_edge: bool) -> int | None:
    """One more than the largest label in `train` and `val`, or `None` if the target is not a class label."""
    name = "edge_label" if per_edge and has_edge_labels(arguments) else "y"
    target = _target(arguments) if name == "y" else _edge_target(arguments)
    if target is None:
        return None
    val = arguments.get("val")
    data = EventDataModule(
        **{key: arguments[key] for key in _KEPT if arguments.get(key) is not None} | target,
        missing="keep",  # A class label has no use for it.
        val=None if is_fraction(val) else val,
        batch_size=8192 if name == "y" else 1,  # an event may have millions of edges
        shuffle_buffer=0,
    )
    loaders: list[Any] = [data.train_dataloader()]
    loaders += [] if val is None or is_fraction(val) else [data.val_dataloader()]
    labels: set[int] = set()
    for loader in loaders:
        for batch in loader:
            y = next(store[name] for store in getattr(batch, "stores", [batch]) if name in store)
            if y.is_floating_point():
                return None
            if name == "edge_label" and y.dtype == torch.bool:
                return 2
            labels.update(y.long().unique().tolist())
            if len(labels) > 100_000:
                raise DataError(
                    f"{name} has over 100,000 different values. For regression, multiply it by 1.0."
                )
    return _classes(name, sorted(labels))


def _target(arguments: Settings) -> Settings | None:
    """The arguments that give `y` and no other tensor."""
    if (y := (arguments.get("event") or {}).get("y")) is not None:
        return {"event": {"y": y}}
    for _, nodes in collections(arguments):
        if (y := (nodes.get("extra") or {}).get("y")) is not None:
            return {"nodes": {"extra": {"y": y}, "cut": nodes.get("cut")}}
    return None


def _edge_target(arguments: Settings) -> Settings:
    return {key: arguments[key] for key in ("nodes", "edges")}


def _classes(name: str, labels: list[int]) -> int:
    shown = (
        f"{name} has the labels " + ", ".join(map(str, labels[:12])) + (", ..." if len(labels) > 12 else "")
    )
    classes = [label for label in labels if label != _UNLABELLED]
    if classes and classes[0] < 0:
        raise DataError(f"{shown}, but the only negative one allowed is -1, for no label. {_RENUMBER}.")
    if len(classes) < 2:
        raise DataError(
            f"{shown}, which is fewer than two classes (-1 means no label). "
            "Give data.train the files of every class, or set model.outputs."
        )
    is_vocabulary = len(classes) >= _FEWEST_WORDS and classes[-1] < _LARGEST_WORD
    if classes[-1] >= 5 * len(classes) and not is_vocabulary:
        raise DataError(
            f"{shown}, which look like codes rather than class numbers. {_RENUMBER}, "
            f"or set model.outputs={classes[-1] + 1}."
        )
    return classes[-1] + 1
