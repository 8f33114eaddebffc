"""The LightningModule."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn

from jaggraph import EventDataModule
from jaggraph.models._batches import Network, as_columns, count_events, event_tensor, features_of, nodes_of
from jaggraph.models._graph import DeepSets, EdgeConvNet
from jaggraph.models._layers import InputScaler, at_least_float32, mlp, summary_width
from jaggraph.models._padded import GRU, Transformer
from jaggraph.models._shapes import shapes_of
from jaggraph.models._tasks import Classification, Regression


class EventModel(LightningModule):
    """Learns `y` from graph batches, dense batches or a flat table. `for_data` fills in the shapes.

    Each collection of nodes has its own network. Their event summaries and the event tensor `features` go
    through an MLP, which for a target per node also sees that node's state.

    Args:
        network: `"edgeconv"`, `"deepsets"`, `"transformer"` or `"gru"`.
        num_features: The flattened width of `x`; `{collection: width}` for several; 0 for a flat table.
        outputs: The number of classes, or with `regression` of values.
        event_features: The flattened width of the event tensor `features`; 0 to do without.
        per_node: True if `y` has a value per node; with several collections, the name of the one with `y`.
        regression: Fit real values rather than classes.
        channels_first: Whether the dense matrices are `[B, F, L]`, or those that are: `["x", "jet.pos"]`.
        width: Hidden features.
        depth: Layers of the network.
        dropout: The dropout rate.
        k: For `EdgeConvNet`, neighbours per node where it searches for them itself.
        dynamic: For `EdgeConvNet`, whether later layers search the learned features.
        heads: For `Transformer`, attention heads.
        lr: AdamW's peak rate, reached after a warm-up and followed by a cosine decay over the run.
        weight_decay: AdamW's weight decay.
    """

    def __init__(
        self,
        network: str = "edgeconv",
        *,
        num_features: int | Mapping[str, int],
        outputs: int = 2,
        event_features: int = 0,
        per_node: bool | str = False,
        regression: bool = False,
        channels_first: bool | Sequence[str] = False,
        width: int = 64,
        depth: int = 2,
        dropout: float = 0.0,
        k: int = 16,
        dynamic: bool = False,
        heads: int = 4,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        # Built-in types only, or the checkpoint would not load with `weights_only=True`.
        sizes = {"outputs": outputs, "width": width, "depth": depth, "k": k, "heads": heads}
        outputs, width, depth, k, heads = (_positive(name, size) for name, size in sizes.items())
        event_features, dropout = int(event_features), float(dropout)
        lr, weight_decay = float(lr), float(weight_decay)
        channels_first = channels_first if isinstance(channels_first, bool) else list(channels_first)
        widths: dict[str | None, int]
        if isinstance(num_features, Mapping):
            num_features = {name: int(size) for name, size in num_features.items()}
            widths = dict(num_features.items())
        else:
            num_features = int(num_features)
            widths = {None: num_features} if num_features else {}
        self.save_hyperparameters()

        kinds: dict[str, Any] = {
            "edgeconv": partial(EdgeConvNet, k=k, dynamic=dynamic),
            "deepsets": DeepSets,
            "transformer": partial(Transformer, heads=heads),
            "gru": GRU,
        }
        if network not in kinds:
            raise ValueError(f'network must be one of {", ".join(kinds)}, not "{network}"')
        if not widths and not event_features:
            raise ValueError('the model has no input: it needs nodes, or an event tensor called "features"')
        self._collections = list(widths)
        self._per_node, self._channels_first = bool(per_node), channels_first
        self._labelled = per_node if isinstance(per_node, str) else None
        if per_node and self._labelled not in widths:
            raise ValueError(f"per_node={per_node!r} must name a collection, or be True with an unnamed one")

        self.scalers = nn.ModuleList(InputScaler(size) for size in widths.values())
        self.networks = nn.ModuleList(kinds[network](size, width, depth, dropout) for size in widths.values())
        self.event_scaler = InputScaler(event_features) if event_features else None
        joined = len(widths) * summary_width(width) + event_features
        self.event_head = mlp(joined, width, 1 if widths else depth, dropout)
        self.node_head = mlp(2 * width, width, 1, dropout) if per_node else None
        self.output = nn.Linear(width, outputs)
        self.task = Regression() if regression else Classification(outputs)

    @classmethod
    def for_data(
        cls, data: EventDataModule, network: str = "edgeconv", *, split: str = "train", **settings: Any
    ) -> Self:
        """A model with the shapes of `data`, from one batch of `split`. A setting of `None` is unset.

        A float `y` means regression. One batch cannot tell how many classes there are, so give `outputs`
        if there are more than two.
        """
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(network, **shapes_of(data, split) | given)

    def forward(self, batch: Any) -> Tensor:
        """Logits or values: `[B, outputs]`, or per node `[N, outputs]` (graphs) or `[B, L, outputs]`."""
        summaries, labelled = [], None
        network: Network
        for name, scaler, network in zip(self._collections, self.scalers, self.networks, strict=True):  # type: ignore[assignment]
            nodes = nodes_of(batch, name, self._channels_first)
            states, summary = nodes.run(network, scaler(features_of(nodes), nodes.mask))
            summaries.append(summary)
            if name == self._labelled:
                labelled = nodes, states
        if self.event_scaler is not None:
            summaries.append(self.event_scaler(as_columns(_needed(batch, "features"), 1)))
        hidden = self.event_head(torch.cat(summaries, dim=1))
        if self.node_head is not None and labelled is not None:
            nodes, states = labelled
            hidden = self.node_head(torch.cat([states, nodes.spread(hidden)], dim=-1))
        return at_least_float32(self.output(hidden))

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        loss = self._loss(batch, record=False)
        self.log("train_loss", loss, prog_bar=True, batch_size=count_events(batch))
        return loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test")

    def on_validation_epoch_end(self) -> None:
        self._log_results("val")

    def on_test_epoch_end(self) -> None:
        self._log_results("test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Tensor]:
        """`prediction`, the class or the values, and for classes `scores`, their probabilities."""
        return self.task.predictions(self(batch))

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = torch.optim.AdamW(
            self.parameters(), lr=self.hparams["lr"], weight_decay=self.hparams["weight_decay"]
        )
        # `OneCycleLR` saves its length, and fails when a run is resumed with more epochs.
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: _rate(step, steps if steps > 0 else math.inf)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _loss(self, batch: Any, *, record: bool) -> Tensor:
        outputs, weight, mask = self(batch), event_tensor(batch, "weight"), None
        if self._per_node:
            nodes = nodes_of(batch, self._labelled, self._channels_first)
            if "y" not in nodes.tensors:
                raise ValueError('the model needs the node tensor "y". Add it to extra.')
            y, mask = as_columns(nodes.tensors["y"], nodes.axes), nodes.mask
            weight = None if weight is None else nodes.spread(weight)
        else:
            y = as_columns(_needed(batch, "y"), 1)
        outputs, y = outputs.flatten(0, -2), y.flatten(0, -2)
        real = y.new_ones(len(y), dtype=torch.bool) if mask is None else mask.flatten()
        losses, counted = self.task.losses(outputs, y, real, record=record)
        if weight is not None:
            losses = losses * weight.flatten().to(losses.dtype)
        return losses.sum() / counted.sum().clamp(min=1)

    def _evaluate(self, batch: Any, stage: str) -> None:
        # Ranks may have different numbers of batches, so nothing is synchronised before the epoch ends.
        loss = self._loss(batch, record=True)
        # Lightning rounds down the ranks' mean count of events. A multiple of the world size divides exactly.
        weight = count_events(batch) * self.trainer.world_size
        self.log(f"{stage}_loss", loss, on_epoch=True, sync_dist=True, batch_size=weight)

    def _log_results(self, stage: str) -> None:
        for name, value in self.task.results().items():
            self.log(f"{stage}_{name}", value, prog_bar=True, sync_dist=True)


def _positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def _needed(batch: Any, name: str) -> Tensor:
    tensor = event_tensor(batch, name)
    if tensor is None:
        raise ValueError(f'the model needs the event tensor "{name}". Add it to event.')
    return tensor


def _rate(step: int, steps: float) -> float:
    """The share of the peak rate: a linear warm-up times a half cosine."""
    warm_up = min(steps / 10, 500)
    return min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * min(1, step / steps))) / 2
