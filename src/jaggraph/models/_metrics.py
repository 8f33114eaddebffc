"""Weighted metrics. Each is made of sums, so it does not depend on the batches or the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

_BINS = 4096
_RANGE = 4.0  # of asinh(log-odds), so log-odds of up to 27


class _Sums(Metric):
    """Keeps `sums` in float64, whatever the model is cast to. MPS has no float64, so there the CPU does."""

    full_state_update = False
    sums: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(shape, dtype=torch.float64, device="cpu"), dist_reduce_fx="sum")

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> nn.Module:
        probe = fn(torch.zeros(0, device=self.sums.device))
        return super()._apply(lambda tensor: tensor.to("cpu" if probe.is_mps else probe.device))

    def _wide(self, values: Tensor) -> Tensor:
        return values.to(self.sums.device).double()


class WeightedMean(_Sums):
    """NaN if the weights are all 0. torchmetrics' `MeanMetric` follows the model into 16 bits."""

    def __init__(self) -> None:
        super().__init__(2)

    def update(self, values: Tensor, weights: Tensor) -> None:
        """Both are `[M]`. A row of weight 0 may have any value."""
        values, weights = self._wide(values), self._wide(weights)
        self.sums += torch.stack([(weights * values).where(weights != 0, 0).sum(), weights.sum()])

    def compute(self) -> Tensor:
        return (self.sums[0] / self.sums[1]).float()


class RootOfMean(WeightedMean):
    def compute(self) -> Tensor:
        return (self.sums[0] / self.sums[1]).sqrt().float()


class HistogramAUC(_Sums):
    """One-against-the-rest AUC, averaged over the classes that have any weight; NaN with fewer than two.

    Scores are counted in bins of their log-odds, so memory does not grow with the data. The thresholds of
    torchmetrics' binned `AUROC` are even in probability, which is too coarse for many classes, and it
    compares every score with every threshold.
    """

    higher_is_better = True

    def __init__(self, classes: int) -> None:
        super().__init__(2, classes, _BINS)  # [not of the class or of it, class, bin]

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """`logits` is `[M, classes]`. `labels` and `weights` are `[M]`. A negative label is ignored."""
        classes = torch.arange(logits.shape[1], device=logits.device)
        log_p = logits.float().log_softmax(1)
        log_odds = log_p - (-log_p.expm1()).log()
        # Near 1, a probability has lost the digits that tell confident events apart.
        best = logits.argmax(1, keepdim=True)
        rest = log_p.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
        log_odds = log_odds.scatter(1, best, log_p.gather(1, best) - rest)
        bins = ((log_odds.asinh() / _RANGE + 1) * (_BINS / 2)).nan_to_num().clamp(0, _BINS - 1).long()
        cells = ((labels[:, None] == classes) * len(classes) + classes) * _BINS + bins
        counted = labels >= 0 if weights is None else weights.where(labels >= 0, 0)
        amounts = self._wide(counted)[:, None].expand_as(cells)
        self.sums.view(-1).index_add_(0, cells.flatten().to(self.sums.device), amounts.flatten())

    def compute(self) -> Tensor:
        others, own = self.sums.cpu()
        beaten = (own * (others.cumsum(1) - others / 2)).sum(1)
        areas: Tensor = beaten / (own.sum(1) * others.sum(1))
        return areas.nanmean().float().to(self.sums.device)
