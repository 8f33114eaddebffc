"""A flat as a dict of padded tensors."""

import math
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from jaggraph import _jit
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Kind
from jaggraph._jit import address, kernel, row_bytes
from jaggraph._offsets import Array, lengths_of, round_up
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
    recipe = program.recipe
    if recipe.reindexed:
        _shift_reindexed(flat, program)
    batch: dict[str, Any] = {}
    for name, nodes in flat.nodes.items():
        tensors = _padded(nodes, recipe.nodes[name], recipe.pads[name])
        if recipe.named:
            batch[name] = tensors
        else:
            batch |= tensors
    return batch | {name: torch.from_numpy(array) for name, array in flat.event.items()}


def _shift_reindexed(flat: Flat, program: Program) -> None:
    """With `side="left"`, moves the results of `reindex` past the padding in front of the nodes they name."""
    recipe = program.recipe
    gaps = {}  # the length of that padding in each event
    for name, pad in recipe.pads.items():
        if pad.side == "left":
            lengths = lengths_of(flat.nodes[name].offsets)
            gaps[name] = _padded_length(lengths, pad) - lengths

    def shift(outputs: dict[str, Output], arrays: dict[str, Array], event_of_row: Array) -> None:
        for name, output in outputs.items():
            array = arrays[name]
            matrix = array.reshape(len(event_of_row), math.prod(array.shape[1:]))
            start = 0
            for expression in output.expressions:
                stop = start + program.width(expression)
                term = expression.term
                if term.kind is Kind.REINDEX and recipe.collection(term.value) in gaps:
                    gap = gaps[recipe.collection(term.value)][event_of_row, None]
                    places = matrix[:, start:stop]
                    places += np.where(places >= 0, gap, 0)
                start = stop

    events = np.arange(len(flat))
    shift(recipe.event, flat.event, events)
    for name, nodes in flat.nodes.items():
        shift(recipe.nodes[name].outputs, nodes.arrays, events.repeat(lengths_of(nodes.offsets)))


def _padded(nodes: Ragged, recipe: NodeRecipe, pad: Pad) -> dict[str, Any]:
    """A collection's tensors, with `mask` and `lengths`."""
    lengths = lengths_of(nodes.offsets)
    length = _padded_length(lengths, pad)
    wrap = pad.mode == "wrap"
    left = pad.side == "left"
    is_full = nodes.offsets[-1] == len(lengths) * length  # as with windows, and most crops

    arrays = {}
    for name, array in nodes.arrays.items():
        if not array.flags.c_contiguous or len(array) < nodes.offsets[-1]:
            raise RuntimeError(f'"{name}" does not fit its offsets. Please report this.')
        output = recipe.outputs.get(name)  # The nodes' `weight` has none.
        value = _filling(pad, name, array.dtype) if output else array.dtype.type(0)
        if pad.channels_first and output and output.matrix:
            padded = np.empty((len(lengths), array.shape[1], length), array.dtype)
            _pad_channels(array, nodes.offsets, value, wrap, left, padded)
        elif is_full:
            padded = array[: nodes.offsets[-1]].reshape(len(lengths), length, *array.shape[1:])
        else:
            padded = np.empty((len(lengths), length, *array.shape[1:]), array.dtype)
            filler = np.full(padded.shape[1:], value).reshape(-1).view(np.uint8)
            _pad_rows(address(array), nodes.offsets, row_bytes(array), filler, wrap, left, address(padded))
        arrays[name] = padded

    arrays["mask"] = np.ones((len(lengths), length), bool) if is_full else _mask(lengths, length, left)
    arrays["lengths"] = lengths
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _mask(lengths: Array, length: int, left: bool) -> Array:
    slots = np.arange(length, dtype=np.int32)
    if left:
        slots = np.ascontiguousarray(slots[::-1])
    return slots < lengths.astype(np.int32)[:, None]


def _filling(pad: Pad, name: str, dtype: Any) -> Any:
    value = pad.value.get(name, 0) if isinstance(pad.value, dict) else pad.value
    if dtype.kind == "b":
        return np.bool_(value == 1)
    if dtype.kind == "i" and not float(value).is_integer():
        raise ValueError(
            f'pad.value: the integer tensor "{name}" cannot hold {value}. Give a value by tensor name.'
        )
    return dtype.type(value)


def _padded_length(lengths: Array, pad: Pad) -> int:
    """`L`, for events of those lengths."""
    longest = pad.length or int(lengths.max(initial=0))
    return round_up(longest, pad.multiple)


@kernel
def _pad_channels(nodes: Array, offsets: Array, value: float, wrap: bool, left: bool, out: Array) -> None:
    """Writes `nodes`, `[N, F]`, to `out`, `[B, F, L]`."""
    length = np.uint64(out.shape[2])
    for event in range(len(out)):
        rows = nodes[offsets[event] : offsets[event + 1]]
        count = min(np.uint64(len(rows)), length)
        for channel in range(out.shape[1]):
            line = out[event, channel]
            if left:
                gap = len(line) - len(rows)
                for slot in range(len(rows)):
                    line[gap + slot] = rows[slot, channel]
                for slot in range(gap - 1, -1, -1):
                    line[slot] = line[slot + len(rows)] if wrap and count else value
                continue
            for slot in range(count):
                line[slot] = rows[slot, channel]
            if wrap and count:
                for slot in range(count, length):
                    line[slot] = line[slot - count]
            else:
                for slot in range(count, length):
                    line[slot] = value


@kernel
def _pad_rows(
    source: int, offsets: Array, row_size: int, filler: Array, wrap: bool, left: bool, out: int
) -> None:
    """From the address `out` on, writes each event's rows, padded to the length of `filler`.

    All sizes are in bytes. With `left`, the event's rows come last.
    """
    padded_size = len(filler)
    for event in range(len(offsets) - 1):
        origin = source + offsets[event] * row_size
        target = out + event * padded_size
        size = min((offsets[event + 1] - offsets[event]) * row_size, padded_size)
        gap = padded_size - size
        if wrap and size:
            # On the left, the copy that does not fit whole comes first, so that the last one ends the row.
            partial = padded_size % size if left else 0
            _jit.move(target, origin + size - partial, partial)
            for done in range(partial, padded_size, size):
                _jit.move(target + done, origin, min(size, padded_size - done))
        elif left:
            _jit.move(target, np.int64(filler.ctypes.data), gap)
            _jit.move(target + gap, origin, size)
        else:
            _jit.move(target, origin, size)
            _jit.move(target + size, np.int64(filler.ctypes.data), gap)


MOST_BYTES = 2 << 30
MOST_PADDING = 0.9


class _Size(NamedTuple):
    """What a collection takes once it is padded to `length`."""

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
    candidates = [name] if name else list(recipe.pads)
    size = max(_size(flat, recipe, candidate) for candidate in candidates)
    argument = f"pad.{size.collection}" if recipe.named else "pad"
    counts = lengths_of(flat.nodes[size.collection].offsets)
    return DataError(
        f"{argument}: {len(flat):,} events padded to {size.length:,} "
        f"nodes take {size.bytes / 2**30:,.1f} GiB. {reason}. The longest, with {counts.max():,} nodes, is "
        f"entry {flat.event['entry'][counts.argmax()]}. Keep fewer nodes with Pad's length or Nodes' limit, "
        "drop such events with cut, or use smaller batches or graphs. A length that you set is never refused "
        "while it fits in memory."
    )


def _size(flat: Flat, recipe: Recipe, name: str) -> _Size:
    nodes = flat.nodes[name]
    length = _padded_length(lengths_of(nodes.offsets), recipe.pads[name])
    per_node = 1 + sum(map(row_bytes, nodes.arrays.values()))  # with `mask`
    for relation in recipe.relations:
        if relation.target == name:
            # An edge has an int64 in `neighbors`, and about one float32 for each of its values.
            per_edge = 8 + 4 * (len(relation.attr) + len(relation.extra))
            per_node += (relation.settings.k or 0) * per_edge
    return _Size(len(flat) * length * per_node, length, name)
