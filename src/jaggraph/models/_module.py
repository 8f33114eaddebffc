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
from jaggraph._batch.graphs import is_padded
from jaggraph.models._batches import (
    Network,
    NodeSet,
    as_columns,
    count_events,
    edge_columns,
    event_mask,
    event_tensor,
    features_of,
    nodes_of,
)
from jaggraph.models._graph import DeepSets, EdgeConvNet
from jaggraph.models._layers import InputScaler, at_least_float32, mlp, summary_width
from jaggraph.models._padded import GRU, Transformer
from jaggraph.models._shapes import scale_of_y, shapes_of
from jaggraph.models._tasks import Classification, Regression


class EventModel(LightningModule):
    """Learns `y` or `edge_label` from graphs, dense batches or a flat table. `for_data` fills in the shapes.

    Each collection of nodes has its own network. Their event summaries and the event tensor `features` go
    through an MLP, which for a target per node also sees that node's state. For a target per edge it also
    sees the states of the edge's two ends, and its `edge_attr`.

    Args:
        network: `"edgeconv"`, `"deepsets"`, `"transformer"` or `"gru"`.
        num_features: The flattened width of `x`; `{collection: width}` for several; 0 for a flat table.
        outputs: The number of classes, or with `regression` of values.
        event_features: The flattened width of the event tensor `features`; 0 to do without.
        per_node: True if `y` has a value per node; with several collections, the name of the one with `y`.
        edge_features: The flattened width of `edge_attr`; `{collection: width}` for several; 0 to do without.
        per_edge: True to learn `edge_label`; with several collections, the one whose edges have it.
        regression: Fit real values rather than classes.
        y_scale: `{"mean": [...], "std": [...]}` if the data module standardises `y`. `forward` and the loss
            are then in those units, and `predict_step` and the metrics in the file's. Training sets it.
        node_weights: Whether `weight` has a value for each node with a target, and not for each event.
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
        edge_features: int | Mapping[str, int] = 0,
        per_edge: bool | str = False,
        regression: bool = False,
        y_scale: Mapping[str, Sequence[float]] | None = None,
        node_weights: bool = False,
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
        num_features, edge_features = _plain_widths(num_features), _plain_widths(edge_features)
        y_scale = y_scale and {key: [float(each) for each in y_scale[key]] for key in ("mean", "std")}
        self.save_hyperparameters()

        widths, edge_widths = _by_collection(num_features), _by_collection(edge_features)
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
        self._per_node, self._per_edge, self._channels_first = bool(per_node), bool(per_edge), channels_first
        if per_node and per_edge:
            raise ValueError("the model learns one target, so set only one of per_node and per_edge")
        argument, target = ("per_edge", per_edge) if per_edge else ("per_node", per_node)
        self._labelled = target if isinstance(target, str) else None
        if target and self._labelled not in widths:
            raise ValueError(f"{argument}={target!r} must name a collection, or be True with an unnamed one")

        self.scalers = nn.ModuleList(InputScaler(size) for size in widths.values())
        self.edge_scalers, self.networks = nn.ModuleDict(), nn.ModuleList()
        for number, (name, size) in enumerate(widths.items()):
            edge_width, has_edge_labels = edge_widths.get(name, 0), self._has_edge_labels(name)
            if edge_width and (network == "edgeconv" or has_edge_labels):
                self.edge_scalers[str(number)] = InputScaler(edge_width)
            # Edges with labels carry messages both ways, and the direction is one more feature.
            edges = {"edge_features": edge_width + has_edge_labels} if network == "edgeconv" else {}
            self.networks.append(kinds[network](size, width, depth, dropout, **edges))
        self.event_scaler = InputScaler(event_features) if event_features else None
        joined = len(widths) * summary_width(width) + event_features
        self.event_head = mlp(joined, width, 1 if widths else depth, dropout)
        self.node_head = mlp(2 * width, width, 1, dropout) if per_node else None
        edge_inputs = 3 * width + edge_widths.get(self._labelled, 0)
        self.edge_head = mlp(edge_inputs, width, 2, dropout) if per_edge else None
        self.output = nn.Linear(width, outputs)
        self.task = Regression(y_scale) if regression else Classification(outputs)
        self._node_weights = node_weights

    @classmethod
    def for_data(
        cls, data: EventDataModule, network: str = "edgeconv", *, split: str = "train", **settings: Any
    ) -> Self:
        """A model with the shapes of `data`, from one batch of `split`. A setting of `None` is unset.

        A float `y` means regression. One batch cannot tell how many classes there are, so give `outputs`
        if there are more than two.
        """
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(network, **shapes_of(data, split, given.get("per_edge")) | given)

    def forward(self, batch: Any) -> Tensor:
        """Logits or values, with `outputs` as the last axis.

        The axes before it are `[B]` for a target per event. Per node they are `[N]` for graphs and `[B, L]`
        for dense batches, and per edge `[E]` and `[B, L, k]`.
        """
        summaries, labelled = [], None
        for number, name in enumerate(self._collections):
            nodes, edge_attr = nodes_of(batch, name, self._channels_first), None
            if str(number) in self.edge_scalers:
                edge_attr = self.edge_scalers[str(number)](edge_columns(nodes, "edge_attr"), nodes.edge_mask)
            network: Network = self.networks[number]  # type: ignore[assignment]
            x = self.scalers[number](features_of(nodes), nodes.mask)
            states, summary = nodes.run(network, x, edge_attr, both_ways=self._has_edge_labels(name))
            summaries.append(summary)
            if name == self._labelled:
                labelled = nodes, states, edge_attr
        if self.event_scaler is not None:
            summaries.append(self.event_scaler(as_columns(_needed(batch, "features"), 1), event_mask(batch)))
        hidden = self.event_head(torch.cat(summaries, dim=1))
        if labelled is not None:
            nodes, states, edge_attr = labelled
            if self.node_head is not None:
                hidden = self.node_head(torch.cat([states, nodes.spread(hidden)], dim=-1))
            elif self.edge_head is not None:
                inputs = [*nodes.ends(states), _per_edge(nodes, hidden)]
                hidden = self.edge_head(torch.cat(inputs + ([] if edge_attr is None else [edge_attr]), -1))
        return at_least_float32(self.output(hidden))

    def _has_edge_labels(self, collection: str | None) -> bool:
        return self._per_edge and collection == self._labelled

    def on_fit_start(self) -> None:
        """The model learns the target as this data module scales it, however the model was made."""
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, EventDataModule) and isinstance(self.task, Regression) and not self._per_edge:
            self.hparams["y_scale"] = self.task.scale = scale_of_y(data)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        loss = self._loss(batch, record=False)
        self._log_loss("train_loss", loss, batch, 1, prog_bar=True)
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
        """`prediction`, the class or the values, and for classes `scores`, their probabilities.

        They have no rows for the padding of `fixed_shapes`.
        """
        if is_padded(batch):
            return self.task.predictions(self._without_padding(self(batch), batch))
        return self.task.predictions(self(batch) if count_events(batch) else self._no_outputs(batch))

    def _mask(self, batch: Any) -> Tensor | None:
        """Which outputs are real, if some are padding."""
        if not self._per_node and not self._per_edge:
            return event_mask(batch)
        nodes = nodes_of(batch, self._labelled, self._channels_first)
        return nodes.edge_mask if self._per_edge else nodes.mask

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _without_padding(self, outputs: Tensor, batch: Any) -> Tensor:
        return outputs[self._mask(batch)]

    def _no_outputs(self, batch: Any) -> Tensor:
        """The outputs for a batch of no events, which a GRU cannot take."""
        shape = (0,) if (mask := self._mask(batch)) is None else mask.shape
        return at_least_float32(self.output.bias.new_zeros(*shape, self.output.out_features))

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
        outputs, weight, mask = self(batch), event_tensor(batch, "weight"), event_mask(batch)
        if self._per_node:
            nodes = nodes_of(batch, self._labelled, self._channels_first)
            if "y" not in nodes.tensors:
                raise ValueError('the model needs the node tensor "y". Add it to extra.')
            y, mask = as_columns(nodes.tensors["y"], nodes.axes), nodes.mask
            if self._node_weights:
                weight = nodes.tensors.get("weight")
                weight = (
                    weight if weight is None or mask is None else weight.flatten().where(mask.flatten(), 0)
                )
            elif weight is not None:
                weight = nodes.spread(weight)
        elif self._per_edge:
            nodes = nodes_of(batch, self._labelled, self._channels_first)
            y, mask = edge_columns(nodes, "edge_label"), nodes.edge_mask
            weight = None if weight is None else _per_edge(nodes, as_columns(weight, 1))
        else:
            y = as_columns(_needed(batch, "y"), 1)
        outputs, y = outputs.flatten(0, -2), y.flatten(0, -2)
        real = y.new_ones(len(y), dtype=torch.bool) if mask is None else mask.flatten()
        sizes = None
        if record:  # With signed weights, an accuracy or an AUC could lie outside 0 to 1.
            sizes = real.float() if weight is None else weight.flatten().abs()
        losses, counted = self.task.losses(outputs, y, real, sizes)
        if weight is not None:
            # Without a ceiling, the model could gain without end by getting a negative event ever more wrong.
            weight = weight.flatten().to(losses.dtype)
            losses = weight * losses.where(weight >= 0, losses.clamp(max=self.task.ceiling(y, counted)))
        return losses.sum() / counted.sum().clamp(min=1)

    def _evaluate(self, batch: Any, stage: str) -> None:
        # Ranks may have different numbers of batches, so nothing is synchronised before the epoch ends.
        loss = self._loss(batch, record=True)
        # Lightning rounds down the ranks' mean count of events. A multiple of the world size divides exactly.
        self._log_loss(f"{stage}_loss", loss, batch, self.trainer.world_size, on_epoch=True, sync_dist=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log_loss(self, name: str, loss: Tensor, batch: Any, factor: int, **how: Any) -> None:
        """Compiled code would be compiled again for another number of real events."""
        self.log(name, loss, batch_size=count_events(batch) * factor, **how)

    def _log_results(self, stage: str) -> None:
        for name, value in self.task.results().items():
            self.log(f"{stage}_{name}", value, prog_bar=True, sync_dist=True)


def _positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def _plain_widths(given: int | Mapping[str, int]) -> int | dict[str, int]:
    return {name: int(size) for name, size in given.items()} if isinstance(given, Mapping) else int(given)


def _by_collection(widths: int | Mapping[str, int]) -> dict[str | None, int]:
    if isinstance(widths, Mapping):
        return dict(widths.items())
    return {None: widths} if widths else {}


def _per_edge(nodes: NodeSet, values: Tensor) -> Tensor:
    """Each event's row of `values`, `[B, W]`, for each of its edges."""
    return nodes.ends(nodes.spread(values))[1]


def _needed(batch: Any, name: str) -> Tensor:
    tensor = event_tensor(batch, name)
    if tensor is None:
        raise ValueError(f'the model needs the event tensor "{name}". Add it to event.')
    return tensor


def _rate(step: int, steps: float) -> float:
    """The share of the peak rate: a linear warm-up times a half cosine."""
    warm_up = min(steps / 10, 500)
    return min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * min(1, step / steps))) / 2
