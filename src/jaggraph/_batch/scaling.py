"""Takes standardised values back to the file's units."""

import math
from typing import Any

import numpy as np
import torch


def unscaled(values: Any, mean: Any, std: Any) -> Any:
    """`values * std + mean`, in at least float32. The last axes of `values` have a value for each mean."""
    if not isinstance(values, torch.Tensor):
        values = np.asarray(values)
    shape = _last_axes(tuple(values.shape), np.size(mean))
    mean = np.reshape(mean, shape)
    std = np.reshape(std, shape)
    if isinstance(values, torch.Tensor):
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        mean = values.new_tensor(mean)
        std = values.new_tensor(std)
    return values * std + mean


def _last_axes(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The fewest last axes of `shape` that hold `size` values."""
    for first in reversed(range(len(shape) + 1)):
        if math.prod(shape[first:]) == size:
            return shape[first:]
    raise ValueError(f"unscale: the shape {list(shape)} does not end with the tensor's {size} values.")
