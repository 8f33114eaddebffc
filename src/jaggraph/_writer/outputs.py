"""One batch's predictions as Arrow rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from jaggraph._errors import did_you_mean
from jaggraph._read.column import Array, offsets_of
from jaggraph._spec.recipe import Recipe

UNNAMED = "prediction"


def to_rows(outputs: Any, batch: Any, recipe: Recipe, per_node: Mapping[str, str]) -> Any:
    """A row for each event. `per_node` gives the collection of the outputs that become lists of nodes."""
    named = dict(outputs) if isinstance(outputs, Mapping) else {UNNAMED: outputs}
    for name in per_node.keys() - named.keys():
        raise ValueError(f'per_node: predict_step gave no output "{name}". {did_you_mean(name, named)}')
    entry = batch["entry"].numpy(force=True)
    columns = {"entry": pa.array(entry)}
    for name, output in named.items():
        values = _numpy(name, output)
        if name == "entry":
            if not np.array_equal(values, entry):
                raise ValueError('the output name "entry" is reserved. Choose another.')
        elif name in per_node:
            columns[name] = _node_lists(
                name, values, batch[per_node[name]] if recipe.named else batch, recipe
            )
        elif values.shape[:1] == entry.shape:
            columns[name] = _nested(values)
        else:
            raise ValueError(
                f'the output "{name}" has the shape {list(values.shape)} for {len(entry)} events. If it has '
                f'a value for each node, pass per_node=["{name}"].'
            )
    return pa.record_batch(columns)


def _numpy(name: str, output: Any) -> Array:
    if isinstance(output, np.ndarray):
        return output
    if not isinstance(output, torch.Tensor):
        raise ValueError(
            f'predict_step must give a tensor or a dict of them, but "{name}" is {type(output)}.'
        )
    narrow = output.is_floating_point() and output.element_size() < 4
    return (output.float() if narrow else output).numpy(force=True)


def _node_lists(name: str, values: Array, nodes: Any, recipe: Recipe) -> Any:
    if recipe.pads:
        mask = nodes["mask"].numpy(force=True)
        leading, offsets = mask.shape, offsets_of(mask.sum(axis=1))
    else:
        offsets = nodes["ptr"].numpy(force=True)
        leading = (int(offsets[-1]),)
    if values.shape[: len(leading)] != leading:
        raise ValueError(
            f'per_node: the output "{name}" has the shape {list(values.shape)}, but one with a value for '
            f"each node of this batch begins with {list(leading)}."
        )
    return pa.LargeListArray.from_arrays(offsets, _nested(values[mask] if recipe.pads else values))


def _nested(values: Array) -> Any:
    """Inner axes as plain lists: older readers fail on a fixed-size list that is null."""
    array = pa.array(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(values.shape[:axis]) + 1) * values.shape[axis]
        array = pa.LargeListArray.from_arrays(offsets, array)
    return array
