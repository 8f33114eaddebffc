"""A flat as a dict of padded tensors."""

from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from jaggraph import _jit
from jaggraph._errors import DataError
from jaggraph._jit import address, kernel, row_bytes
from jaggraph._offsets import Array, lengths_of
from jaggraph._prepare.flat import Flat, Ragged
from jaggraph._prepare.program import Program
from jaggraph._settings.public import Pad
from jaggraph._settings.recipe import NodeRecipe, Output, Recipe


def to_dense(flat: Flat, program: Program) -> dict[str, Any]:
    check_size(flat, program.recipe)
    try:
        return _to_dense(flat, program)
    except MemoryError:
        raise too_large(flat, program.recipe, "There is not enough memory for that") from None


def _to_dense(flat: Flat, program: Program) -> dict[str, Any]:
    recipe, batch = program.recipe, dict[str, Any]()
    masks = {name: _mask(flat.nodes[name].offsets, pad) for name, pad in recipe.pads.items()}
    if recipe.reindexed:
        gaps = {
            name: mask.shape[1] - lengths
            for name, (mask, lengths) in masks.items()
            if recipe.pads[name].side == "left"
        }
        _shift_places(program, recipe.event, flat.event, gaps, np.arange(len(flat)))
        for name, nodes in flat.nodes.items():
            events = np.arange(len(flat)).repeat(masks[name][1])
            _shift_places(program, recipe.nodes[name].outputs, nodes.arrays, gaps, events)
    for name, nodes in flat.nodes.items():
        padded = _padded(nodes, recipe.nodes[name], recipe.pads[name], *masks[name])
        batch |= {name: padded} if recipe.named else padded
    return batch | {name: torch.from_numpy(array) for name, array in flat.event.items()}


def _shift_places(
    program: Program,
    outputs: dict[str, Output],
    arrays: dict[str, Array],
    gaps: dict[str, Array],
    events: Array,
) -> None:
    """Moves the results of `reindex` past the padding in front. `gaps` has its length for each event."""
    for name, output in outputs.items():
        start = 0
        for expression in output.expressions:
            stop, term = start + program.width(expression), expression.term
            if term.op == "reindex" and (gap := gaps.get(program.recipe.collection(term.value))) is not None:
                places = arrays[name].reshape(len(events), row_bytes(arrays[name]) // arrays[name].itemsize)[
                    :, start:stop
                ]
                places += (places >= 0) * gap[events, None]
            start = stop


def _padded(nodes: Ragged, recipe: NodeRecipe, pad: Pad, mask: Array, lengths: Array) -> dict[str, Any]:
    length, wrap, left, arrays = mask.shape[1], pad.mode == "wrap", pad.side == "left", {}
    for name, array in nodes.arrays.items():
        if not array.flags.c_contiguous or len(array) < nodes.offsets[-1]:
            raise RuntimeError(f'"{name}" does not fit its offsets. Please report this.')
        output = recipe.outputs.get(name)  # The nodes' `weight` has none.
        value = _filling(pad, name, array.dtype) if output else array.dtype.type(0)
        if pad.channels_first and output and output.matrix:
            arrays[name] = np.empty((len(lengths), array.shape[1], length), array.dtype)
            _pad_channels(array, nodes.offsets, value, wrap, left, arrays[name])
        else:
            arrays[name] = np.empty((len(lengths), length, *array.shape[1:]), array.dtype)
            filler = np.full(arrays[name].shape[1:], value).reshape(-1).view(np.uint8)
            _pad_rows(
                address(array), nodes.offsets, row_bytes(array), filler, wrap, left, address(arrays[name])
            )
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


def _mask(offsets: Array, pad: Pad) -> tuple[Array, Array]:
    """`mask` and `lengths`."""
    lengths = lengths_of(offsets)
    places = np.arange(-(-(pad.length or lengths.max(initial=0)) // pad.multiple) * pad.multiple)
    places = np.ascontiguousarray(places[::-1] if pad.side == "left" else places, np.int32)
    return places < lengths.astype(np.int32)[:, None], lengths


@kernel
def _pad_channels(nodes: Array, offsets: Array, value: float, wrap: bool, left: bool, out: Array) -> None:
    length = np.uint64(out.shape[2])
    for event in range(len(out)):
        own = nodes[offsets[event] : offsets[event + 1]]
        count = min(np.uint64(len(own)), length)
        for channel in range(out.shape[1]):
            line = out[event, channel]
            if left:
                gap = len(line) - len(own)
                for slot in range(len(own)):
                    line[gap + slot] = own[slot, channel]
                for slot in range(gap - 1, -1, -1):
                    line[slot] = line[slot + len(own)] if wrap and count else value
                continue
            for slot in range(count):
                line[slot] = own[slot, channel]
            if wrap and count:
                for slot in range(count, length):
                    line[slot] = line[slot - count]
            else:
                for slot in range(count, length):
                    line[slot] = value


@kernel
def _pad_rows(source: int, offsets: Array, row: int, filler: Array, wrap: bool, left: bool, out: int) -> None:
    """From the address `out` on, writes each event's rows, padded to the length of `filler`.

    With `left`, the event's own rows come last.
    """
    size = len(filler)
    for event in range(len(offsets) - 1):
        target, origin = out + event * size, source + offsets[event] * row
        own = min((offsets[event + 1] - offsets[event]) * row, size)
        if wrap and own:
            lead = size % own if left else 0
            _jit.move(target, origin + own - lead, lead)
            for done in range(lead, size, own):
                _jit.move(target + done, origin, min(own, size - done))
        else:
            _jit.move(target + (size - own if left else 0), origin, own)
            _jit.move(target + (0 if left else own), np.int64(filler.ctypes.data), size - own)


MOST_BYTES = 2 << 30
MOST_PADDING = 0.9


class _Size(NamedTuple):
    bytes: int
    length: int
    collection: str


def check_size(flat: Flat, recipe: Recipe) -> None:
    """Raises if a collection cannot be held, or has no `length` and would be huge and almost all padding."""
    for name, pad in recipe.pads.items():
        size = _size(flat, recipe, name)
        if size.bytes <= MOST_BYTES:
            continue
        padding = 1 - flat.nodes[name].offsets[-1] / (len(flat) * size.length)
        if pad.length is None and padding > MOST_PADDING:
            reason = (
                f"{padding:.0%} of that is padding. Without a length, a batch of over "
                f"{MOST_BYTES >> 30} GiB may be at most {MOST_PADDING:.0%} padding"
            )
            raise too_large(flat, recipe, reason, name)
        memory = psutil.virtual_memory().total
        if size.bytes > memory:
            reason = f"There is not enough memory for that: the limit is this machine's {memory >> 30} GiB"
            raise too_large(flat, recipe, reason, name)


def too_large(flat: Flat, recipe: Recipe, reason: str, name: str | None = None) -> DataError:
    """The error for the collection `name`, or else for the largest."""
    size = max(_size(flat, recipe, each) for each in ([name] if name else recipe.pads))
    counts = lengths_of(flat.nodes[size.collection].offsets)
    return DataError(
        f"pad{f'.{size.collection}' if recipe.named else ''}: {len(flat):,} events padded to {size.length:,} "
        f"nodes take {size.bytes / 2**30:,.1f} GiB. {reason}. The longest, with {counts.max():,} nodes, is "
        f"entry {flat.event['entry'][counts.argmax()]}. Keep fewer nodes with Pad's length or Nodes' limit, "
        "drop such events with cut, or use smaller batches or graphs. A length that you set is never refused "
        "while it fits in memory."
    )


def _size(flat: Flat, recipe: Recipe, name: str) -> _Size:
    nodes, pad = flat.nodes[name], recipe.pads[name]
    length = pad.length or int(lengths_of(nodes.offsets).max(initial=0))
    length = -(-length // pad.multiple) * pad.multiple
    per_node = 1 + sum(map(row_bytes, nodes.arrays.values()))  # with `mask`
    for relation in recipe.relations:
        if relation.target == name:  # int64 `neighbors`, and about one float32 for each value of an edge
            per_node += (relation.settings.k or 0) * (8 + 4 * (len(relation.attr) + len(relation.extra)))
    return _Size(len(flat) * length * per_node, length, name)
