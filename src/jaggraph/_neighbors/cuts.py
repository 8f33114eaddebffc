"""Asking an edge cut which edges stay, block by block."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jaggraph._neighbors.metric import Integers

# Edges in a block. Fewer make a cut's fixed cost show, and more take memory for no gain.
BLOCK = 1 << 17

Keep = Callable[[Integers], NDArray[np.bool_]]


def ask(keep: Keep, block: Integers) -> NDArray[np.bool_]:
    """Whether each edge of `block` `[2, e]` stays, checked since kernels read the answer."""
    stays = np.asarray(keep(block))
    if stays.dtype != bool or stays.shape != block.shape[1:]:
        raise ValueError(
            f"an edge cut must give true or false for each of {block.shape[1]} edges, "
            f"got {stays.dtype} {list(stays.shape)}"
        )
    return np.require(stays, requirements=["C", "W"])


def cut(index: Integers, ptr: Integers, keep: Keep) -> tuple[Tensor, Integers]:
    """The edges that stay of `index` `[2, E]`, which is sorted by centre, and their offsets per event."""
    stays = np.empty(index.shape[1], bool)
    for start in range(0, len(stays), BLOCK):
        stays[start : start + BLOCK] = ask(keep, index[:, start : start + BLOCK])
    index = index.compress(stays, axis=1)
    return torch.from_numpy(index), index[1].searchsorted(ptr)
