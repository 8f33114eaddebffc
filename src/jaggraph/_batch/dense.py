"""A flat as a dict of padded tensors."""

from typing import Any

import numpy as np
import torch

from jaggraph._extract.copying import address, as_bytes, pad_rows, row_bytes
from jaggraph._extract.flat import Flat, Ragged
from jaggraph._jit import brief, kernel
from jaggraph._read.column import Array
from jaggraph._spec.recipe import NodeRecipe, Recipe
from jaggraph._spec.settings import Pad


def to_dense(flat: Flat, recipe: Recipe) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name, nodes in flat.nodes.items():
        padded = _padded(nodes, recipe.nodes[name], recipe.pads[name])
        batch |= {name: padded} if recipe.named else padded
    return batch | {name: torch.from_numpy(array) for name, array in flat.event.items()}


def _padded(nodes: Ragged, recipe: NodeRecipe, pad: Pad) -> dict[str, Any]:
    mask, lengths = _mask(nodes.offsets, pad.length or 0)
    length, wrap, arrays = mask.shape[1], pad.mode == "wrap", {}
    for name, array in nodes.arrays.items():
        value = _filling(pad, name, array.dtype)
        if pad.channels_first and recipe.outputs[name].matrix:
            arrays[name] = np.empty((len(lengths), array.shape[1], length), np.float32)
            _pad_channels(array, nodes.offsets, value, wrap, arrays[name])
        else:
            arrays[name] = np.empty((len(lengths), length, *array.shape[1:]), array.dtype)
            filler = as_bytes(np.full(arrays[name].shape[1:], value))
            pad_rows(address(array), nodes.offsets, row_bytes(array), filler, wrap, as_bytes(arrays[name]))
    arrays |= {"mask": mask, "lengths": lengths}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _filling(pad: Pad, name: str, dtype: Any) -> Any:
    value = pad.value.get(name, 0) if isinstance(pad.value, dict) else pad.value
    if dtype.kind == "b":
        return np.bool_(value == 1)
    if dtype.kind == "i" and not float(value).is_integer():
        raise ValueError(
            f'pad.value: the integer tensor "{name}" cannot hold {value}. Give a value by tensor name.'
        )
    return dtype.type(value)


@brief
def _mask(offsets: Array, length: int) -> tuple[Array, Array]:
    """`mask` and `lengths`. A `length` of 0 stands for the longest event's."""
    lengths, longest = np.empty(len(offsets) - 1, np.int64), 0
    for event in range(len(lengths)):
        lengths[event] = offsets[event + 1] - offsets[event]
        longest = max(longest, lengths[event])
    mask = np.zeros((len(lengths), length or longest), np.bool_)
    for event in range(len(lengths)):
        mask[event, : lengths[event]] = True
    return mask, lengths


@kernel
def _pad_channels(nodes: Array, offsets: Array, value: float, wrap: bool, out: Array) -> None:
    length = np.uint64(out.shape[2])
    for event in range(len(out)):
        own = nodes[offsets[event] : offsets[event + 1]]
        count = min(np.uint64(len(own)), length)
        for channel in range(out.shape[1]):
            line = out[event, channel]
            for slot in range(count):
                line[slot] = own[slot, channel]
            if wrap and count:
                for slot in range(count, length):
                    line[slot] = line[slot - count]
            else:
                for slot in range(count, length):
                    line[slot] = value
