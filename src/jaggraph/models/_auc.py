"""The area under the ROC curve, in memory that does not grow with the data."""

import torch
from torch import Tensor
from torchmetrics import Metric

_BINS = 4096
_RANGE = 4.0  # of asinh(log-odds), so log-odds of up to 27


class HistogramAUC(Metric):
    """One-against-the-rest AUC, averaged over the classes that occur; NaN with fewer than two.

    Scores are counted in bins of their log-odds. The thresholds of torchmetrics' binned `AUROC` are even in
    probability, which is too coarse for many classes, and it compares every score with every threshold.
    """

    full_state_update = False
    higher_is_better = True
    counts: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        # [not of the class or of it, class, bin]
        self.add_state("counts", torch.zeros(2, classes, _BINS, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """`logits` is `[M, classes]`, and `labels` is `[M]`, negative for rows to ignore."""
        classes = torch.arange(logits.shape[1], device=logits.device)
        log_p = logits.float().log_softmax(1)
        log_odds = log_p - (-log_p.expm1()).log()
        # Near 1, a probability has lost the digits that tell confident events apart.
        best = logits.argmax(1, keepdim=True)
        rest = log_p.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
        log_odds = log_odds.scatter(1, best, log_p.gather(1, best) - rest)
        bins = ((log_odds.asinh() / _RANGE + 1) * (_BINS / 2)).nan_to_num().clamp(0, _BINS - 1).long()
        cells = ((labels[:, None] == classes) * len(classes) + classes) * _BINS + bins
        counted = (labels >= 0).long()[:, None].expand_as(cells)
        self.counts.view(-1).index_add_(0, cells.flatten(), counted.flatten())

    def compute(self) -> Tensor:
        others, own = self.counts.cpu().double()
        beaten = (own * (others.cumsum(1) - others / 2)).sum(1)
        areas: Tensor = beaten / (own.sum(1) * others.sum(1))
        return areas.nanmean().float().to(self.counts.device)
