"""Weighted metrics. Each is made of sums, so it does not depend on the batches or the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

# The AUC's bins divide asinh(log-odds) evenly from -4 to 4, which covers log-odds from -27 to 27.
_BINS = 4096
_RANGE = 4.0


class _Sums(Metric):
    """Keeps `sums` in float64, whatever the model is cast to. MPS has no float64, so there the CPU does."""

    full_state_update = False
    sums: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(shape, dtype=torch.float64, device="cpu"), dist_reduce_fx="sum")

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> nn.Module:
        """Torch moves and casts a module through this. An empty tensor shows where `fn` would move it."""
        probe = fn(torch.zeros(0, device=self.sums.device))
        device = "cpu" if probe.is_mps else probe.device
        return super()._apply(lambda tensor: tensor.to(device))

    def _like_sums(self, values: Tensor) -> Tensor:
        """`values` with the device and the type of `sums`."""
        return values.to(self.sums.device).double()


class WeightedMean(_Sums):
    """The mean is NaN if the weights are all 0. torchmetrics' `MeanMetric` follows the model into 16 bits."""

    def __init__(self) -> None:
        super().__init__(2)  # the sum of the weighted values, and that of the weights

    def update(self, values: Tensor, weights: Tensor) -> None:
        """Both are `[M]`. A row of weight 0 may have any value."""
        values = self._like_sums(values)
        weights = self._like_sums(weights)
        weighted_values = (weights * values).where(weights != 0, 0)
        self.sums += torch.stack([weighted_values.sum(), weights.sum()])

    def compute(self) -> Tensor:
        return self._mean().float()

    def _mean(self) -> Tensor:
        total, total_weight = self.sums
        mean: Tensor = total / total_weight
        return mean


class RootOfMean(WeightedMean):
    """The square root of the weighted mean. Given squared errors, it is the RMSE."""

    def compute(self) -> Tensor:
        return self._mean().sqrt().float()


class HistogramAUC(_Sums):
    """One-against-the-rest AUC, averaged over the classes that have any weight; NaN with fewer than two.

    Scores are counted in bins of their log-odds, so memory does not grow with the data. The thresholds of
    torchmetrics' binned `AUROC` are even in probability, which is too coarse for many classes, and it
    compares every score with every threshold.
    """

    higher_is_better = True

    def __init__(self, classes: int) -> None:
        # For each class, two histograms of its scores: in the rows of the other classes, and in its own.
        super().__init__(2, classes, _BINS)

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """`logits` is `[M, classes]`. `labels` and `weights` are `[M]`. A negative label is ignored."""
        num_classes = logits.shape[1]
        classes = torch.arange(num_classes, device=logits.device)
        is_positive = (labels[:, None] == classes).long()  # [M, classes]
        bins = _bins_of(_log_odds(logits))
        # Each score adds its row's weight to `sums[is_positive, class, bin]`.
        flat_index = (is_positive * num_classes + classes) * _BINS + bins

        is_labelled = labels >= 0
        row_weights = is_labelled if weights is None else weights.where(is_labelled, 0)
        amounts = self._like_sums(row_weights)[:, None].expand_as(flat_index)
        self.sums.view(-1).index_add_(0, flat_index.flatten().to(self.sums.device), amounts.flatten())

    def compute(self) -> Tensor:
        """A class's AUC is the share of pairs of a positive and a negative that are in the right order."""
        negatives, positives = self.sums.cpu()  # each [classes, bins]
        # A negative in the same bin is a tie, which counts half.
        negatives_below = negatives.cumsum(1) - negatives / 2
        ordered_pairs = (positives * negatives_below).sum(1)
        all_pairs = positives.sum(1) * negatives.sum(1)
        areas: Tensor = ordered_pairs / all_pairs
        return areas.nanmean().float().to(self.sums.device)


def _log_odds(logits: Tensor) -> Tensor:
    """`log(p / (1 - p))` for the probability `p` of each class, `[M, classes]`."""
    log_p = logits.float().log_softmax(1)
    log_odds = log_p - (-log_p.expm1()).log()
    # Near 1, a probability has lost the digits that tell confident events apart. So for the best class,
    # `1 - p` is taken as the sum of the other probabilities.
    best = logits.argmax(1, keepdim=True)
    log_others = log_p.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    return log_odds.scatter(1, best, log_p.gather(1, best) - log_others)


def _bins_of(log_odds: Tensor) -> Tensor:
    """The bin of each score. Those beyond the range go to the first or the last."""
    positions = (log_odds.asinh() / _RANGE + 1) * (_BINS / 2)
    return positions.nan_to_num().clamp(0, _BINS - 1).long()
