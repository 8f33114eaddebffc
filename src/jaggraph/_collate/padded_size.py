"""Refuses to pad a whole batch to the length of one huge event."""

from typing import NamedTuple

import numpy as np

from jaggraph._errors import DataError
from jaggraph._jit import row_bytes
from jaggraph._prepare.flat import Flat
from jaggraph._recipe.recipe import Recipe

MOST_BYTES = 2 << 30
MOST_PADDING = 0.9


class _Size(NamedTuple):
    bytes: int
    length: int
    collection: str


def check_size(flat: Flat, recipe: Recipe) -> None:
    """Raises if a collection with no `length` would be both huge and almost all padding."""
    for name, pad in recipe.pads.items():
        if pad.length is None and (size := _size(flat, recipe, name)).bytes > MOST_BYTES:
            padding = 1 - flat.nodes[name].offsets[-1] / (len(flat) * size.length)
            if padding > MOST_PADDING:
                reason = (
                    f"{padding:.0%} of that is padding. Without a length, a batch of over "
                    f"{MOST_BYTES >> 30} GiB may be at most {MOST_PADDING:.0%} padding"
                )
                raise too_large(flat, recipe, reason, name)


def too_large(flat: Flat, recipe: Recipe, reason: str, name: str | None = None) -> DataError:
    """The error for the collection `name`, or else for the largest."""
    size = max(_size(flat, recipe, each) for each in ([name] if name else recipe.pads))
    counts = np.diff(flat.nodes[size.collection].offsets)
    return DataError(
        f"pad{f'.{size.collection}' if recipe.named else ''}: {len(flat):,} events padded to {size.length:,} "
        f"nodes take {size.bytes / 2**30:,.1f} GiB. {reason}. The longest, with {counts.max():,} nodes, is "
        f"entry {flat.event['entry'][counts.argmax()]}. Keep fewer nodes with Pad's length or Nodes' limit, "
        "drop such events with cut, or use smaller batches or graphs. A length that you set is never refused "
        "while it fits in memory."
    )


def _size(flat: Flat, recipe: Recipe, name: str) -> _Size:
    nodes, pad = flat.nodes[name], recipe.pads[name]
    length = pad.length or int(np.diff(nodes.offsets).max(initial=0))
    length = -(-length // pad.multiple) * pad.multiple
    per_node = 1 + sum(map(row_bytes, nodes.arrays.values()))  # with `mask`
    for relation in recipe.relations:
        if relation.target == name:  # int64 `neighbors`, and about one float32 for each value of an edge
            per_node += (relation.settings.k or 0) * (8 + 4 * (len(relation.attr) + len(relation.extra)))
    return _Size(len(flat) * length * per_node, length, name)
