"""Edges that come block by block, and are cut before they are joined."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jaggraph._neighbors.metric import Integers
from jaggraph._neighbors.search import Search

# Edges in a block: few enough for a cut's arrays to stay in the processor's cache.
BLOCK = 1 << 16

Keep = Callable[[Integers], NDArray[np.bool_]]


def split(index: Integers) -> Iterator[Integers]:
    """Edges `[2, E]` as blocks `[2, e]`."""
    return (index[:, start : start + BLOCK] for start in range(0, index.shape[1], BLOCK))


def collect(blocks: Iterable[Integers], search: Search, keep: Keep) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` that `keep` lets stay, and their offsets per event. Blocks come in centre order."""
    kept = [
        np.empty((2, 0), np.int64),
        *(block.take(np.flatnonzero(keep(block)), axis=1) for block in blocks),
    ]
    index = np.concatenate(kept, axis=1)
    return torch.from_numpy(index), index[1].searchsorted(search.ptr)
