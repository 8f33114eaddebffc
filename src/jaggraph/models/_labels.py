"""Finds labels that a reference model would learn, but not as the user means them."""

import warnings

import numpy as np
from torch import Tensor

from jaggraph import DataError, EventDataModule
from jaggraph.core import Fitted, Flat, Output, as_typed
from jaggraph.models._tasks import UNLABELLED

_SIGNS = {UNLABELLED, 1}
_SAMPLE_BYTES = 256 << 20


def check_labels(data: EventDataModule, collection: str | None, y: Tensor) -> None:
    """Checks the training labels, of which `y` is one batch.

    Args:
        collection: The one whose nodes have the labels, by its name in the recipe. `None` is for the events.
    """
    recipe = data.recipe
    output = recipe.event["y"] if collection is None else recipe.nodes[collection].outputs["y"]
    if y.is_floating_point():
        _warn_of_brackets(data, output)
        return
    in_batch = set(y.unique().tolist())
    # Padding may have added zeros, and a batch may lack a rare class. So a larger sample decides.
    if UNLABELLED in in_batch and in_batch <= {0, *_SIGNS} and _sampled(data, collection) == _SIGNS:
        (expression,) = output.expressions
        raise DataError(
            f'{expression} has the labels -1 and 1, but -1 means "no label", so the model would learn only '
            f"one class. For the classes 0 and 1, write ({expression.text}) > 0."
        )


def _warn_of_brackets(data: EventDataModule, output: Output) -> None:
    """`["label"]` looks like the list of `x`, but makes a float of a class."""
    if not output.matrix or len(output.expressions) > 1:
        return
    (expression,) = output.expressions
    if not data.open_split("train").program.type(expression).dtype.startswith("float"):
        quoted = as_typed(expression.text)
        warnings.warn(
            f"y is [{quoted}], and a list gives floats, so the model does regression. For classes, write "
            f"{quoted} without the brackets. For regression, write float({expression.text}).",
            stacklevel=1,
        )


def _sampled(data: EventDataModule, collection: str | None) -> set[int]:
    """The different labels in a sample of the training split."""
    split = data.open_split("train")
    recipe = split.recipe
    if collection is None:
        program = split.program.only(event={"y": recipe.event["y"]})
    else:
        program = split.program.only({collection: recipe.nodes[collection]})

    def labels_of(flat: Flat) -> list[int]:
        tensors = flat.event if collection is None else flat.nodes[collection].arrays
        labels: list[int] = np.unique(tensors["y"]).tolist()
        return labels

    chunks = split.sample("Checking the labels", program, labels_of, Fitted(), budget=_SAMPLE_BYTES)
    return {label for chunk in chunks for label in chunk.result}
