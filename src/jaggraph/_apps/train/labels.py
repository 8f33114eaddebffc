"""Finds the number of classes, for a model whose `outputs` is not set.

Files are often sorted by class, so a sample would miss some. Every label is read, by a second data module
that computes as little else as it can.
"""

from collections.abc import Iterator
from typing import Any

import torch

from jaggraph import DataError, EventDataModule
from jaggraph._apps.train.settings import SettingsDict
from jaggraph.core import ClassCounts, Output, Recipe, is_fraction

_UNLABELLED = -1
_MAX_DISTINCT_LABELS = 100_000
_LABELS_IN_A_MESSAGE = 12
_EVENTS_PER_BATCH = 8192

# Labels are sparse if the largest is at least this many times their number.
_SPARSE_RATIO = 5
# Many sparse labels are a sample of a vocabulary, such as a shop's items. A few are codes, such as PDG ids.
_MIN_VOCABULARY_SAMPLE = 200
_MAX_VOCABULARY_SIZE = 100_000

# The arguments that say which events there are, and how they are read.
_READING_KEYS = (
    "train",
    "explode",
    "define",
    "cut",
    "storage_options",
    "transform",
    "columns",
    "num_workers",
)


def count_classes(recipe: Recipe, arguments: SettingsDict, *, prefer_edge_labels: bool) -> int | None:
    """Returns one more than the largest label in `train` and `val`, or `None` if there are no class labels.

    Args:
        recipe: The recipe of the data module that the model trains on.
        arguments: The arguments of that data module, with its functions and credentials.
        prefer_edge_labels: Whether the target is `edge_label` if the edges have one. Otherwise it is `y`.
    """
    has_edge_labels = any("edge_label" in relation.extra for relation in recipe.relations)
    label_settings: SettingsDict | None
    if prefer_edge_labels and has_edge_labels:
        tensor_name = "edge_label"
        label_settings = {"nodes": arguments["nodes"], "edges": arguments["edges"]}
        batch_size = 1  # An event may have millions of edges.
    else:
        tensor_name = "y"
        label_settings = _settings_for_y(recipe)
        batch_size = _EVENTS_PER_BATCH
    if label_settings is None:
        return None

    counts = ClassCounts()
    for batch in _label_batches(arguments, label_settings, batch_size):
        labels = _find_tensor(batch, tensor_name)
        if labels.is_floating_point():
            return None
        if tensor_name == "edge_label" and labels.dtype == torch.bool:
            return 2
        counts.add(ClassCounts.of(labels.long().flatten().numpy()))
        if len(counts) > _MAX_DISTINCT_LABELS:
            raise DataError(
                f"{tensor_name} has over {_MAX_DISTINCT_LABELS:,} different values. "
                "For regression, wrap its expression in float(...)."
            )
    return _number_of_classes(tensor_name, counts.classes)


def _settings_for_y(recipe: Recipe) -> SettingsDict | None:
    """Returns the `event` or `nodes` argument that gives `y` and no other tensor, if there is a `y`."""
    if "y" in recipe.event:
        return {"event": {"y": _as_written(recipe.event["y"])}}
    for nodes in recipe.nodes.values():
        if "y" in nodes.outputs:
            cut = None if nodes.cut is None else nodes.cut.text
            return {"nodes": {"extra": {"y": _as_written(nodes.outputs["y"])}, "cut": cut}}
    return None


def _as_written(tensor: Output) -> str | list[str]:
    """Returns the setting that a tensor was parsed from: one expression, or a list of them."""
    texts = [expression.text for expression in tensor.expressions]
    return texts if tensor.matrix else texts[0]


def _label_batches(arguments: SettingsDict, label_settings: SettingsDict, batch_size: int) -> Iterator[Any]:
    """Yields the batches of `train` and then of `val`, with just the tensors of `label_settings`."""
    reading_settings = {key: arguments[key] for key in _READING_KEYS if arguments.get(key) is not None}
    val_files = arguments.get("val")
    if is_fraction(val_files):
        val_files = None  # Those events are read with the rest of train.
    data = EventDataModule(
        **reading_settings,
        **label_settings,
        missing="keep",  # A class label has no use for a rule about missing floats.
        val=val_files,
        batch_size=batch_size,
        shuffle_buffer=0,
    )
    loaders = [data.train_dataloader()]
    if val_files is not None:
        loaders.append(data.val_dataloader())
    for loader in loaders:
        yield from loader


def _find_tensor(batch: Any, name: str) -> torch.Tensor:
    """Returns the first tensor of that name in a dict, or in the stores of a PyG batch."""
    stores = getattr(batch, "stores", [batch])
    tensor: torch.Tensor = next(store[name] for store in stores if name in store)
    return tensor


def _number_of_classes(tensor_name: str, labels: list[int]) -> int:
    """Returns one more than the largest of the sorted, distinct `labels`, if they are class numbers."""
    finding = f"{tensor_name} has the labels " + ", ".join(map(str, labels[:_LABELS_IN_A_MESSAGE]))
    if len(labels) > _LABELS_IN_A_MESSAGE:
        finding += ", ..."

    classes = [label for label in labels if label != _UNLABELLED]
    listed = classes if len(classes) <= _LABELS_IN_A_MESSAGE else "[...]"
    renumber = f"Number the classes from 0, by wrapping the expression as in code(..., {listed})"
    if classes and classes[0] < 0:
        raise DataError(f"{finding}, but the only negative one allowed is -1, for no label. {renumber}.")
    if len(classes) < 2:
        remedy = "Give data.train the files of every class, or set model.outputs."
        if labels == [_UNLABELLED, 1]:
            remedy = 'If -1 is a class too, add "> 0" to the expression.'
        raise DataError(f"{finding}, which is fewer than two classes (-1 means no label). {remedy}")

    largest = classes[-1]
    is_sparse = largest >= _SPARSE_RATIO * len(classes)
    is_vocabulary = len(classes) >= _MIN_VOCABULARY_SAMPLE and largest < _MAX_VOCABULARY_SIZE
    if is_sparse and not is_vocabulary:
        raise DataError(
            f"{finding}, which look like codes rather than class numbers. {renumber}, "
            f"or set model.outputs={largest + 1}."
        )
    return largest + 1
