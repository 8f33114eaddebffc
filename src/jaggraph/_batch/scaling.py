"""Takes standardised values back to the file's units."""

from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
import torch


def unscaled(values: Any, mean: Any, std: Any) -> Any:
    """`values * std + mean`, in at least float32. The last axes of `values` have a value for each mean."""
    is_tensor = isinstance(values, torch.Tensor)
    values, size = values if is_tensor else np.asarray(values), np.size(mean)
    sizes = list(accumulate(reversed(values.shape), mul, initial=1))
    if size not in sizes:
        raise ValueError(
            f"unscale: the shape {list(values.shape)} does not end with the tensor's {size} values."
        )
    shape = values.shape[values.ndim - sizes.index(size) :]
    mean, std = np.reshape(mean, shape), np.reshape(std, shape)
    if is_tensor:
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        mean, std = values.new_tensor(mean), values.new_tensor(std)
    return values * std + mean
