"""Casts batches to the Trainer's precision, once their edges are found and with float64 left as it is.

Lightning casts the tensors of a dict before any hook sees them, which would round the positions that
`on_device` edges are found from. So the loader has that cast skipped, and the data module casts later.
"""

from typing import Any

import torch
from lightning.pytorch.plugins import Precision
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from jaggraph._collate.containers import each_tensor


class _SkipsOneCast(Tensor):
    """`to(dtype)` gives the same values as a plain tensor, so no hook ever meets this class."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        plain = self.as_subclass(Tensor)
        return plain if args and isinstance(args[0], torch.dtype) else plain.to(*args, **kwargs)


def _casts(plugin: Precision) -> bool:
    dtypes = torch.float32, torch.float64
    return any(plugin.convert_input(torch.empty(0, dtype=dtype)).dtype != dtype for dtype in dtypes)


def skipping_cast(batch: Any, plugin: Precision) -> Any:
    """A batch for which `plugin.convert_input` gives back `batch`. Lightning does not cast graphs."""

    def marked(tensor: Tensor) -> Tensor:
        return tensor.as_subclass(_SkipsOneCast) if tensor.is_floating_point() else tensor

    return apply_to_collection(batch, Tensor, marked) if _casts(plugin) else batch


def cast(batch: Any, plugin: Precision) -> Any:
    """The batch in the plugin's precision. A tensor is float64 only if the user asked, so it stays."""
    if not _casts(plugin):
        return batch
    return each_tensor(
        batch, lambda each: each if each.dtype == torch.float64 else plugin.convert_input(each)
    )
