"""The logged metrics, against sums over every row and every pair of rows."""

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import EventDataModule
from jaggraph.models import EventModel
from tests.models.events import NODES, events, trainer

SIZES = np.random.default_rng(0).integers(0, 6, 90)
WEIGHTS = np.random.default_rng(1).normal(size=90) ** 3 * (np.arange(90) % 7 > 0)


def evaluated(y, per_node=False, precision="32-true", **settings):
    """What is logged, and each row's predictions, target and absolute weight."""
    sample = ak.with_field(events(SIZES), WEIGHTS, "w")
    nodes, event = NODES | {"extra": {"y": y} if per_node else {}}, {} if per_node else {"y": y}
    event |= {"weight": "float64(w)"}
    data = EventDataModule(test=sample, predict=sample, nodes=nodes, event=event, missing="keep", **settings)
    torch.manual_seed(0)
    model, run = EventModel.for_data(data, "deepsets", split="test", width=8), trainer(precision=precision)
    (logged,) = run.test(model, data, verbose=False)
    outputs, targets = [], []
    for batch, predicted in zip(data.test_dataloader(), run.predict(model, data), strict=True):
        real = batch["mask"] if per_node and "mask" in batch else slice(None)
        outputs.append(predicted.get("scores", predicted["prediction"])[real])
        targets.append(batch["y"][real])
    weights = np.abs(WEIGHTS).repeat(SIZES if per_node else 1)
    return logged, torch.cat(outputs).double().numpy(), torch.cat(targets).numpy(), weights


@pytest.mark.parametrize(
    ("y", "settings"),
    [
        ("where(count(a) == 2, -1, label)", {"batch_size": 7}),
        ("label", {"batch_size": 1, "precision": "bf16-true"}),
        ("role", {"per_node": True, "batch_size": 16}),
        ("role", {"per_node": True, "pad": {}}),
    ],
)
def test_accuracy_and_auc_are_weighted_by_absolute_weights(y, settings):
    logged, scores, labels, weights = evaluated(y, **settings)
    accuracy = np.average(scores.argmax(1) == labels, weights=weights * (labels >= 0))
    assert logged["test_accuracy"] == pytest.approx(accuracy, 1e-6)
    wins = (1 + np.sign(scores[labels == 1, 1, None] - scores[labels == 0, 1])) / 2
    auc = np.average(wins, weights=np.outer(weights[labels == 1], weights[labels == 0]))
    assert logged["test_auc"] == pytest.approx(auc, abs=2e-3)


@pytest.mark.parametrize(
    ("y", "settings"),
    [
        (["direction", "where(count(a) == 2, nan, label)"], {"batch_size": 7}),
        ("float64(direction)", {"batch_size": 1, "precision": "bf16-true"}),
        ("b", {"per_node": True, "pad": {}}),
    ],
)
def test_rmse_is_weighted_by_absolute_weights(y, settings):
    logged, values, targets, weights = evaluated(y, **settings)
    squares = np.square(values - targets).reshape(len(weights), -1).mean(1)
    known = np.isfinite(squares)
    assert logged["test_rmse"] == pytest.approx(
        np.average(squares[known], weights=weights[known]) ** 0.5, 1e-6
    )
