"""What is learned: losses, metrics and predictions for classes and for real values.

Outputs are `[M, outputs]`, for `M` events, node slots or edge slots. `real`, `[M]`, is false for padding.
`y` is `[M, 1]` for classes, and has the shape of the outputs for real values.
`metric_weights`, `[M]`, is what each row counts for in the metrics. With `None`, the metrics are not updated.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics import MetricCollection

from jaggraph import DataError
from jaggraph.core import unscaled
from jaggraph.models._metrics import HistogramAUC, RootOfMean, WeightedMean

UNLABELLED = -1
_MOST_SHOWN = 10  # labels in a message
_MOST_AUC_CLASSES = 4096  # whose histograms take 256 MiB


class _Task(nn.Module):
    """Holds the metrics, which `losses` updates."""

    metrics: MetricCollection

    def results(self) -> dict[str, Tensor]:
        """The metrics over all ranks since the last call, less those that are undefined."""
        values = self.metrics.compute()
        # State that is made in inference mode, as in `Trainer.validate`, could not be updated in a later fit.
        with torch.inference_mode(False):
            self.metrics.reset()
        return {name: value for name, value in values.items() if not value.isnan()}


class Classification(_Task):
    """Cross-entropy on the labels 0 to `classes - 1`, with accuracy and AUC."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        if classes < 2:
            raise ValueError(f"outputs is the number of classes, so it must be 2 or more, not {classes}")
        self.classes = classes
        self.metrics = MetricCollection({"accuracy": WeightedMean()}, compute_groups=False)
        if classes <= _MOST_AUC_CLASSES:
            self.metrics.add_metrics({"auc": HistogramAUC(classes)})

    def losses(
        self, outputs: Tensor, y: Tensor, real: Tensor, metric_weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss, and whether it counts: it is real and has a label. Both are `[M]`."""
        if y.shape[1] != 1:
            raise ValueError(
                f"y has {y.shape[1]} values, but a class label is one integer or boolean. If they are all "
                "equal, as after group_by, add [0] to its expression. If they are one-hot, use argmax."
            )
        if y.is_floating_point():
            raise ValueError(
                "y is a float, but a class label is one integer or boolean. For classes, wrap its expression "
                "in int(...), and do not put it in a list. Otherwise set regression=True."
            )
        labels = y[:, 0].long().where(real, UNLABELLED)
        # On an accelerator the check would stall every step; its own assertion stops the run there.
        if labels.is_cpu and not torch.compiler.is_compiling():
            self._check_labels(labels)
        counted = labels >= 0
        if metric_weights is not None:
            is_correct = outputs.argmax(1) == labels
            self.metrics["accuracy"].update(is_correct, metric_weights.where(counted, 0))
            if "auc" in self.metrics:
                self.metrics["auc"].update(outputs, labels, metric_weights)
        losses = cross_entropy(outputs, labels, ignore_index=UNLABELLED, reduction="none")
        return losses, counted

    def _check_labels(self, labels: Tensor) -> None:
        wrong = labels[(labels < UNLABELLED) | (labels >= self.classes)]
        if len(wrong) > 0:
            raise DataError(
                f"y has the label {int(wrong.max())}, but the model's classes are 0 to {self.classes - 1}, "
                f"and {UNLABELLED} for no label. For more classes, give the model their number as outputs, "
                f"as in EventModel.for_data(data, outputs={max(int(labels.max()) + 1, self.classes)}). To "
                "number them from 0, wrap y's expression as in code(..., "
                f"{labels.unique().tolist()[:_MOST_SHOWN]}), with all its values. To predict a quantity, "
                "wrap it in float(...)."
            )

    def ceiling(self, y: Tensor, counted: Tensor) -> Tensor | float:
        """The most loss that a negative weight multiplies.

        It is the loss when the right class gets a hundredth of the probability of a blind guess.
        """
        return math.log(100 * self.classes)

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        """The probability of each class, `[..., classes]`, and the likeliest class, `[...]`."""
        return {"scores": outputs.softmax(-1), "prediction": outputs.argmax(-1)}


class Regression(_Task):
    """Mean squared error, with its root as a metric. A row whose target is not finite does not count.

    With the `scale` of a standardised target, the metric and the predictions are in the file's units.
    """

    def __init__(self, scale: Mapping[str, Sequence[float]] | None = None) -> None:
        super().__init__()
        self.scale = scale
        self.metrics = MetricCollection({"rmse": RootOfMean()}, compute_groups=False)

    def losses(
        self, outputs: Tensor, y: Tensor, real: Tensor, metric_weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss, and whether it counts: it is real and its target is finite. Both are `[M]`."""
        if y.shape != outputs.shape:
            raise ValueError(
                f"y has {y.shape[1]} values, but the model has {outputs.shape[1]} outputs. In regression, it "
                "needs one for each value. For classes, y must be an integer, and not be in a list."
            )
        counted = real & y.isfinite().all(1)
        errors = (outputs - y.to(outputs.dtype)).where(counted[:, None], 0)
        if metric_weights is not None:
            errors_in_file_units = errors
            if self.scale:
                errors_in_file_units = errors * errors.new_tensor(self.scale["std"])
            squares = errors_in_file_units.square().mean(1)
            self.metrics["rmse"].update(squares, metric_weights.where(counted, 0))
        return errors.square().mean(1), counted

    def ceiling(self, y: Tensor, counted: Tensor) -> Tensor | float:
        """The most loss that a negative weight multiplies: that of an error of twice the targets' range."""
        if len(y) == 0:
            return 0.0
        y = y.float()
        largest = y.where(counted[:, None], -math.inf).amax(0)
        smallest = y.where(counted[:, None], math.inf).amin(0)
        # If no row counts, the difference is minus infinity.
        ranges = (largest - smallest).clamp(min=0)
        return (2 * ranges).square().mean()

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        """The values in the file's units, `[..., outputs]`, or `[...]` if there is one output."""
        if self.scale:
            outputs = unscaled(outputs, **self.scale)
        return {"prediction": outputs.squeeze(-1)}
