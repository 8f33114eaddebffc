"""The layers that the networks share. None needs a minimum number of nodes or events."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

_MOST_DEVIATIONS = 20.0


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mlp(in_features: int, width: int, depth: int, dropout: float = 0.0) -> nn.Sequential:
    """`depth` hidden layers, `[..., in_features]` to `[..., width]`."""
    layers = nn.Sequential()
    for size in [in_features] + [width] * (depth - 1):
        layers.extend([nn.Linear(size, width), nn.LayerNorm(width), nn.GELU(), nn.Dropout(dropout)])
    return layers


class InputScaler(nn.Module):
    """Standardises each column by the mean and deviation of all the values seen in training so far.

    Unlike batch normalisation it works on one row or none, and ignores padding. A value that is masked
    or not finite becomes 0, the mean. Only the result has the model's precision. The statistics are float32,
    or float64 for float64 input, since 16 bits cannot hold a running mean.
    """

    count: Tensor
    mean: Tensor
    deviation: Tensor
    like_result: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(features, dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(features, dtype=torch.float32))
        self.register_buffer("deviation", torch.zeros(features, dtype=torch.float32))
        self.register_buffer("like_result", torch.zeros(1), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        statistics, dtype = (self.mean, self.deviation), self.mean.dtype
        self.mean, self.deviation = (each.float() for each in statistics)  # MPS has no float64.
        super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        if dtype == torch.float64 or self.mean.itemsize < 4:
            dtype = torch.float32 if self.mean.is_mps else dtype
            self.mean, self.deviation = (each.to(dtype).to(self.mean.device) for each in statistics)
        return self

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *args: Any) -> None:
        self._widen(saved.get(f"{prefix}mean", self.mean))
        super()._load_from_state_dict(saved, prefix, *args)

    def _widen(self, like: Tensor) -> None:
        if like.dtype == torch.float64 != self.mean.dtype:
            self.mean, self.deviation = self.mean.double(), self.deviation.double()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`x` is `[..., features]` of any type, and `mask` is `[...]`."""
        if x.shape[-1] != len(self.mean):
            raise ValueError(
                f"the model takes {len(self.mean)} features, but the batch has {x.shape[-1]}. "
                "Use the data settings that the model was made for."
            )
        x = x.to(torch.promote_types(x.dtype, self.mean.dtype))
        valid = x.isfinite() if mask is None else x.isfinite() & mask[..., None]
        if self.training:
            self._update(x.detach().flatten(0, -2), valid.flatten(0, -2))
        mean, deviation = self.mean.to(x.dtype), self.deviation.to(x.dtype)
        # A constant column has a deviation of rounding errors, which must not be magnified.
        scale = deviation.where(deviation > 1e-6 * mean.abs(), 1)
        scaled = ((x - mean) / scale).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return scaled.where(valid, 0).to(self.like_result.dtype)

    def _update(self, x: Tensor, valid: Tensor) -> None:
        self._widen(x)
        count = valid.sum(0)
        mean = x.where(valid, 0).sum(0) / count.clamp(min=1)
        variance = (x - mean).where(valid, 0).square().sum(0) / count.clamp(min=1)
        self.count += count
        share = count.to(x.dtype) / self.count.clamp(min=1)
        shift = mean - self.mean
        before = self.deviation.to(x.dtype).square()
        self.deviation.copy_(((1 - share) * (before + share * shift.square()) + share * variance).sqrt())
        self.mean.copy_(self.mean + share * shift)


def summary_width(width: int) -> int:
    """The width of a network's event summary."""
    return 2 * width + 1


def summarize(first: Tensor, total: Tensor, counts: Tensor) -> Tensor:
    """`first` `[B, W]`, the mean of the nodes from their `total` `[B, W]`, and their number's logarithm."""
    counts = counts[:, None].to(total.dtype)
    rest = torch.cat([total / counts.clamp(min=1), counts.log1p() / 2], dim=1)
    return torch.cat([first, rest.to(first.dtype)], dim=1)
