"""The layers that the networks share. None needs a minimum number of nodes or events."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

_MOST_DEVIATIONS = 20.0  # Standardised values are clipped to this many deviations from the mean.
_ROUNDING_ERROR = 1e-6  # A column is constant if its deviation is at most this share of its mean.


def at_least_float32(x: Tensor) -> Tensor:
    """`x` as float32, unless it is float64. Sums and losses need more than 16 bits."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mlp(in_features: int, width: int, depth: int, dropout: float = 0.0) -> nn.Sequential:
    """`depth` hidden layers, `[..., in_features]` to `[..., width]`."""
    layers = nn.Sequential()
    input_widths = [in_features] + [width] * (depth - 1)
    for size in input_widths:
        layers.extend([nn.Linear(size, width), nn.LayerNorm(width), nn.GELU(), nn.Dropout(dropout)])
    return layers


class InputScaler(nn.Module):
    """Standardises each column by the mean and deviation of all the values seen in training so far.

    Unlike batch normalisation it works on one row or none, and ignores padding. A value that is masked
    or not finite becomes 0, the mean. Only the result has the model's precision. The statistics are float32,
    or float64 for float64 input, since 16 bits cannot hold a running mean.

    Attributes:
        count: The number of values seen so far in each column, `[features]`.
        mean: Their mean.
        deviation: Their standard deviation.
        like_result: A tensor that is cast with the model, and so has the type that the result is to have.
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
        """Torch moves and casts a module through this. The statistics move, but keep their precision."""
        mean = self.mean
        deviation = self.deviation
        # `fn` may move them to MPS, which has no float64.
        self.mean = mean.float()
        self.deviation = deviation.float()
        super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]

        is_now_below_float32 = self.mean.itemsize < torch.float32.itemsize
        if mean.dtype == torch.float64 or is_now_below_float32:
            device = self.mean.device
            dtype = torch.float32 if self.mean.is_mps else mean.dtype
            self.mean = mean.to(dtype).to(device)
            self.deviation = deviation.to(dtype).to(device)
        return self

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *args: Any) -> None:
        """Torch copies saved values into the buffers, which would round statistics that were float64."""
        saved_mean = saved.get(f"{prefix}mean", self.mean)
        self._widen_for(saved_mean)
        super()._load_from_state_dict(saved, prefix, *args)

    def _widen_for(self, values: Tensor) -> None:
        """Makes the statistics float64 if `values` is."""
        if values.dtype == torch.float64 and self.mean.dtype != torch.float64:
            self.mean = self.mean.double()
            self.deviation = self.deviation.double()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`x` is `[..., features]` of any type, and `mask` is `[...]`. The result has the shape of `x`."""
        if x.shape[-1] != len(self.mean):
            raise ValueError(
                f"the model takes {len(self.mean)} features, but the batch has {x.shape[-1]}. "
                "Use the data settings that the model was made for."
            )
        x = x.to(torch.promote_types(x.dtype, self.mean.dtype))
        valid = x.isfinite()
        if mask is not None:
            valid = valid & mask[..., None]
        if self.training:
            self._update(x.detach().flatten(0, -2), valid.flatten(0, -2))

        mean = self.mean.to(x.dtype)
        deviation = self.deviation.to(x.dtype)
        # A constant column has a deviation of rounding errors, which must not be magnified.
        varies = deviation > _ROUNDING_ERROR * mean.abs()
        scale = deviation.where(varies, 1)
        scaled = ((x - mean) / scale).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return scaled.where(valid, 0).to(self.like_result.dtype)

    def _update(self, x: Tensor, valid: Tensor) -> None:
        """Merges the `valid` values of `x` into the statistics. Both are `[M, features]`."""
        self._widen_for(x)
        new_count = valid.sum(0)
        new_mean = x.where(valid, 0).sum(0) / new_count.clamp(min=1)
        new_variance = (x - new_mean).where(valid, 0).square().sum(0) / new_count.clamp(min=1)

        # The variance of two groups together is the mean of their own, plus that of their two means.
        self.count += new_count
        new_share = new_count.to(x.dtype) / self.count.clamp(min=1)
        shift = new_mean - self.mean
        old_variance = self.deviation.to(x.dtype).square()
        variance = (1 - new_share) * (old_variance + new_share * shift.square()) + new_share * new_variance
        self.deviation.copy_(variance.sqrt())
        self.mean.copy_(self.mean + new_share * shift)


def summary_width(width: int) -> int:
    """The width of the event summary of a network whose node states have that width."""
    return 2 * width + 1


def summarize(pooled: Tensor, totals: Tensor, counts: Tensor) -> Tensor:
    """Each event's summary, `[B, 2 * W + 1]`: `pooled`, its nodes' mean, and the logarithm of their number.

    Args:
        pooled: The network's own view of each event, `[B, W]`, such as the maximum over its nodes.
        totals: The sum of each event's node states, `[B, W]`.
        counts: Each event's number of nodes, `[B]`.
    """
    counts = counts[:, None].to(totals.dtype)
    means = totals / counts.clamp(min=1)
    log_counts = counts.log1p() / 2
    means_and_counts = torch.cat([means, log_counts], dim=1)
    return torch.cat([pooled, means_and_counts.to(pooled.dtype)], dim=1)
