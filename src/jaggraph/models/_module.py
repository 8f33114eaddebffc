"""`EventModel`, the LightningModule that joins the networks, the heads and the task."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from jaggraph import EventDataModule
from jaggraph.core import BatchView
from jaggraph.models._batches import (
    Network,
    NodeSet,
    as_columns,
    channels_first_tensors,
    edge_columns,
    event_columns,
    features_of,
    nodes_of,
)
from jaggraph.models._graph import DeepSets, EdgeConvNet
from jaggraph.models._layers import InputScaler, at_least_float32, mlp, summary_width
from jaggraph.models._padded import GRU, Transformer
from jaggraph.models._shapes import scale_of_y, shapes_of
from jaggraph.models._tasks import Classification, Regression

_MOST_WARM_UP_STEPS = 500

# A width for each collection by its name, which is `None` if there is just one and it is unnamed.
Widths = dict[str | None, int]


class _Encoded(NamedTuple):
    """What a collection's network made of it.

    Attributes:
        nodes: The collection, as the batch has it.
        states: Each node's state, `[N, width]` or `[B, L, width]`.
        summary: Each event's summary, `[B, summary_width(width)]`.
        edge_attr: The standardised `edge_attr`, if the model uses it.
    """

    nodes: NodeSet
    states: Tensor
    summary: Tensor
    edge_attr: Tensor | None


class _Truth(NamedTuple):
    """What the outputs are compared with. Each tensor begins with the same axes as the outputs.

    Attributes:
        y: The labels or values, with one axis of columns.
        mask: Which rows are real, or `None` if all are.
        weight: What each row's loss is multiplied by, if anything. It may be flat already.
    """

    y: Tensor
    mask: Tensor | None
    weight: Tensor | None


class EventModel(LightningModule):
    """A LightningModule that trains a small network on jaggraph's batches, as a baseline.

    Make one with `EventModel.for_data(data)`, which fills in all the arguments that describe the data. It
    learns `edge_label` if the batch has one, and otherwise the tensor `y`, of the events or of the nodes.

    Each collection of nodes has its own network, which gives a state for each node and a summary of each
    event. An MLP then gets the summaries and the event tensor `features`. To predict for a node, it also gets
    that node's state. To predict for an edge, it gets the states of its two ends, and its `edge_attr`.

    Args:
        network: `"edgeconv"`, `"deepsets"`, `"transformer"` or `"gru"`.
        num_features: The number of values that each node has in `x`. With several collections, a dict of such
            numbers. It is 0 if there are no nodes.
        outputs: The number of classes, or with `regression` the number of values to predict.
        event_features: The number of values that each event has in the tensor `features`. With 0, that tensor
            is not used.
        per_node: Whether `y` has a value for each node. With several collections, the name of the one that
            has `y`.
        edge_features: The number of values that each edge has in `edge_attr`. With several collections, a
            dict of such numbers. With 0, that tensor is not used.
        per_edge: Whether to learn `edge_label`. With several collections, the name of the one whose edges
            have it.
        regression: Whether to predict real values, and not classes.
        y_scale: The `{"mean": [...], "std": [...]}` with which the data module standardises `y`. Training
            sets it for you. `forward` and the loss are in standardised units, and `predict_step` and the
            metrics in those of the file.
        node_weights: Whether `weight` has a value for each node that has a label, and not one for each event.
        channels_first: Whether a padded batch's matrices are `[B, F, L]`. If only some are, their names, such
            as `["x", "jet.pos"]`.
        width: The number of hidden features.
        depth: The number of layers in the network.
        dropout: The dropout rate.
        k: For `"edgeconv"`, the number of neighbours wherever it searches for them itself.
        dynamic: For `"edgeconv"`, whether the layers after the first search for neighbours in the learned
            features.
        heads: For `"transformer"`, the number of attention heads.
        lr: The peak learning rate of AdamW. It is reached after a warm-up, and then falls along a cosine
            until the end of the run.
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
        # `save_hyperparameters` stores what the arguments' names hold by then. That must be built-in types
        # only, or the checkpoint would not load with `weights_only=True`.
        outputs = _positive("outputs", outputs)
        width = _positive("width", width)
        depth = _positive("depth", depth)
        k = _positive("k", k)
        heads = _positive("heads", heads)
        event_features = int(event_features)
        dropout = float(dropout)
        lr = float(lr)
        weight_decay = float(weight_decay)
        if not isinstance(channels_first, bool):
            channels_first = list(channels_first)
        num_features = _plain_widths(num_features)
        edge_features = _plain_widths(edge_features)
        if y_scale:
            y_scale = {key: list(map(float, y_scale[key])) for key in ("mean", "std")}
        self.save_hyperparameters()

        node_widths = _by_collection(num_features)
        edge_widths = _by_collection(edge_features)
        make_network = _network_maker(network, k=k, dynamic=dynamic, heads=heads)
        if not node_widths and not event_features:
            raise ValueError('the model has no input: it needs nodes, or an event tensor called "features"')
        self._collections = list(node_widths)
        self._labelled = _labelled_collection(per_node, per_edge, self._collections)
        self._per_node = bool(per_node)
        self._per_edge = bool(per_edge)
        self._node_weights = node_weights
        self._channels_first = channels_first_tensors(channels_first, self._collections)

        # Checkpoints store the modules by these names, and the optimiser's state by their order.
        # A collection's modules are found by its number in `_collections`.
        self.scalers = nn.ModuleList(InputScaler(node_width) for node_width in node_widths.values())
        self.edge_scalers = nn.ModuleDict()
        self.networks = nn.ModuleList()
        for number, (collection, node_width) in enumerate(node_widths.items()):
            edge_width = edge_widths.get(collection, 0)
            has_edge_labels = self._has_edge_labels(collection)
            # Of the networks only `EdgeConvNet` reads `edge_attr`, but so does the head for edge labels.
            if edge_width and (network == "edgeconv" or has_edge_labels):
                self.edge_scalers[str(number)] = InputScaler(edge_width)
            edge_settings = {}
            if network == "edgeconv":
                # Edges with labels carry messages both ways, and the direction is one more feature.
                edge_settings["edge_features"] = edge_width + 1 if has_edge_labels else edge_width
            self.networks.append(make_network(node_width, width, depth, dropout, **edge_settings))
        self.event_scaler = InputScaler(event_features) if event_features else None

        event_inputs = len(node_widths) * summary_width(width) + event_features
        event_depth = 1 if node_widths else depth  # For a flat table, this head is the whole network.
        self.event_head = mlp(event_inputs, width, event_depth, dropout)
        node_inputs = 2 * width  # the states of the node and of its event
        self.node_head = mlp(node_inputs, width, 1, dropout) if per_node else None
        # These are the states of the edge's source, its target and its event, and then its `edge_attr`.
        edge_inputs = 3 * width + edge_widths.get(self._labelled, 0)
        self.edge_head = mlp(edge_inputs, width, 2, dropout) if per_edge else None
        self.output = nn.Linear(width, outputs)
        self.task = Regression(y_scale) if regression else Classification(outputs)

    @classmethod
    def for_data(
        cls, data: EventDataModule, network: str = "edgeconv", *, split: str = "train", **settings: Any
    ) -> Self:
        """A model that fits the batches of a data module. It looks at one batch to find the sizes.

        A float `y` means regression, and an integer or boolean `y` means classification. One batch cannot
        show how many classes there are, so pass `outputs` if there are more than two.

        Args:
            data: An `EventDataModule`.
            network: `"edgeconv"`, `"deepsets"`, `"transformer"` or `"gru"`.
            split: The split to take the batch from.
            settings: Any other arguments of `EventModel`, such as `width=32`. `None` means the default.
        """
        if "num_classes" in settings:
            raise TypeError(
                f'for_data has no argument "num_classes". Write outputs={settings["num_classes"]}.'
            )
        given = {name: value for name, value in settings.items() if value is not None}
        shapes = shapes_of(data, split, given.get("per_edge"), given.get("regression"))
        return cls(network, **(shapes | given))

    def forward(self, batch: Any) -> Tensor:
        """The logits of the classes, or in regression the predicted values.

        With a label for each event, the shape is `[B, outputs]`. With one for each node, it is `[N, outputs]`
        for a graph batch and `[B, L, outputs]` for a padded one. With one for each edge, it is
        `[E, outputs]`, or the shape of `neighbors` or `adjacency` followed by `outputs`.
        """
        view = self._view(batch)
        encoded = [self._encode(view, number) for number in range(len(self._collections))]
        event_inputs = [collection.summary for collection in encoded]
        if self.event_scaler is not None:
            event_inputs.append(self.event_scaler(event_columns(view, "features"), view.event_mask))
        hidden = self.event_head(torch.cat(event_inputs, dim=1))  # [B, width]

        if self.node_head is not None:
            labelled = encoded[self._collections.index(self._labelled)]
            hidden = self.node_head(_node_head_inputs(labelled, hidden))
        elif self.edge_head is not None:
            labelled = encoded[self._collections.index(self._labelled)]
            hidden = self.edge_head(_edge_head_inputs(labelled, hidden))
        return at_least_float32(self.output(hidden))

    def _view(self, batch: Any) -> BatchView:
        if isinstance(batch, Data) and "ptr" not in batch and "batch" not in batch:  # It is a single graph.
            batch = Batch.from_data_list([batch])
        return BatchView.of(batch, self._channels_first)

    def _encode(self, view: BatchView, number: int) -> _Encoded:
        """Standardises the inputs of the collection with that number, and runs its network on them."""
        collection = self._collections[number]
        nodes = nodes_of(view, collection)
        edge_attr = None
        if str(number) in self.edge_scalers:
            edge_scaler = self.edge_scalers[str(number)]
            edge_attr = edge_scaler(edge_columns(nodes, "edge_attr"), nodes.edge_mask)
        x = self.scalers[number](features_of(nodes), nodes.mask)
        network: Network = self.networks[number]  # type: ignore[assignment]
        states, summary = nodes.run(network, x, edge_attr, both_ways=self._has_edge_labels(collection))
        return _Encoded(nodes, states, summary, edge_attr)

    def _has_edge_labels(self, collection: str | None) -> bool:
        return self._per_edge and collection == self._labelled

    # Lightning's hooks

    def on_fit_start(self) -> None:
        """The model learns the target as this data module scales it, however the model was made."""
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, EventDataModule) and isinstance(self.task, Regression) and not self._per_edge:
            scale = scale_of_y(data)
            self.task.scale = scale
            self.hparams["y_scale"] = scale

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        loss = self._loss(batch, record=False)
        self._log_loss("train_loss", loss, batch, count_factor=1, prog_bar=True)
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
        """A dict with `prediction`, which is the likeliest class, or in regression the predicted values.

        In classification it also has `scores`, the probability of each class. With `fixed_shapes`, neither
        has rows for the padding.
        """
        view = self._view(batch)
        has_fixed_shapes = view.event_mask is not None
        if has_fixed_shapes:
            outputs = self._without_padding(self(batch), batch)
        elif view.num_events == 0:
            outputs = self._no_outputs(view)
        else:
            outputs = self(batch)
        return self.task.predictions(outputs)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = torch.optim.AdamW(
            self.parameters(), lr=self.hparams["lr"], weight_decay=self.hparams["weight_decay"]
        )
        estimate = self.trainer.estimated_stepping_batches
        total_steps = estimate if estimate > 0 else math.inf
        # `OneCycleLR` saves its length, and fails when a run is resumed with more epochs.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate_share(step, total_steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    # Predictions

    def _output_mask(self, view: BatchView) -> Tensor | None:
        """Which outputs are real, or `None` if the batch has no padding."""
        if self._per_node:
            return nodes_of(view, self._labelled).mask
        if self._per_edge:
            return nodes_of(view, self._labelled).edge_mask
        return view.event_mask

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _without_padding(self, outputs: Tensor, batch: Any) -> Tensor:
        """The real outputs. Their number varies from batch to batch, so this is not compiled."""
        return outputs[self._output_mask(self._view(batch))]

    def _no_outputs(self, view: BatchView) -> Tensor:
        """The outputs for a batch of no events, which a GRU cannot take."""
        mask = self._output_mask(view)
        shape = (0,) if mask is None else mask.shape
        return at_least_float32(self.output.bias.new_zeros(*shape, self.output.out_features))

    # The loss and the metrics

    def _loss(self, batch: Any, *, record: bool) -> Tensor:
        """The mean of the weighted losses of the events, nodes or edges that have a target.

        With `record`, the batch also counts in the metrics.
        """
        outputs = self(batch).flatten(0, -2)  # [M, outputs]
        truth = self._truth(self._view(batch))
        y = truth.y.flatten(0, -2)
        real = y.new_ones(len(y), dtype=torch.bool) if truth.mask is None else truth.mask.flatten()
        weight = None if truth.weight is None else truth.weight.flatten()

        metric_weights = None
        if record:
            # With signed weights, an accuracy or an AUC could lie outside 0 to 1.
            metric_weights = real.float() if weight is None else weight.abs()
        losses, counted = self.task.losses(outputs, y, real, metric_weights)

        if weight is not None:
            weight = weight.to(losses.dtype)
            # Without a ceiling, the model could gain without end by getting a negative event ever more wrong.
            capped_losses = losses.clamp(max=self.task.ceiling(y, counted))
            losses = weight * torch.where(weight >= 0, losses, capped_losses)
        return losses.sum() / counted.sum().clamp(min=1)

    def _truth(self, view: BatchView) -> _Truth:
        if self._per_node:
            return self._node_truth(view)
        if self._per_edge:
            return self._edge_truth(view)
        return _Truth(event_columns(view, "y"), view.event_mask, view.event_tensor("weight"))

    def _node_truth(self, view: BatchView) -> _Truth:
        nodes = nodes_of(view, self._labelled)
        if "y" not in nodes.node_tensors:
            raise ValueError('the model needs the node tensor "y". Add it to extra.')
        y = as_columns(nodes.node_tensors["y"], nodes.node_axes)
        if self._node_weights:
            weight = nodes.node_tensors.get("weight")
            if weight is not None and nodes.mask is not None:
                weight = weight.flatten().where(nodes.mask.flatten(), 0)
        else:
            weight = view.event_tensor("weight")
            if weight is not None:
                weight = nodes.spread(weight)
        return _Truth(y, nodes.mask, weight)

    def _edge_truth(self, view: BatchView) -> _Truth:
        nodes = nodes_of(view, self._labelled)
        y = edge_columns(nodes, "edge_label")
        weight = view.event_tensor("weight")
        if weight is not None:
            weight = _spread_to_edges(nodes, as_columns(weight, 1))
        return _Truth(y, nodes.edge_mask, weight)

    def _evaluate(self, batch: Any, stage: str) -> None:
        # Ranks may have different numbers of batches, so nothing is synchronised before the epoch ends.
        loss = self._loss(batch, record=True)
        # Lightning rounds down the ranks' mean count of events. A multiple of the world size divides exactly.
        world_size = self.trainer.world_size
        self._log_loss(f"{stage}_loss", loss, batch, count_factor=world_size, on_epoch=True, sync_dist=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log_loss(self, name: str, loss: Tensor, batch: Any, count_factor: int, **options: Any) -> None:
        """Logs the loss, as that of `count_factor` times the batch's real events.

        This is not compiled, since it would be compiled again for every other number of real events.
        """
        num_events = self._view(batch).num_events
        self.log(name, loss, batch_size=num_events * count_factor, **options)

    def _log_results(self, stage: str) -> None:
        for name, value in self.task.results().items():
            self.log(f"{stage}_{name}", value, prog_bar=True, sync_dist=True)


# The constructor's arguments


def _positive(name: str, value: Any) -> int:
    """The argument `name` as a built-in integer, which must be 1 or more."""
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def _plain_widths(widths: int | Mapping[str, int]) -> int | dict[str, int]:
    """The same widths, in built-in types."""
    if isinstance(widths, Mapping):
        return {collection: int(width) for collection, width in widths.items()}
    return int(widths)


def _by_collection(widths: int | Mapping[str, int]) -> Widths:
    """A single number is the width of the unnamed collection, and 0 means that there is none."""
    if isinstance(widths, Mapping):
        return dict(widths.items())
    return {None: widths} if widths else {}


def _network_maker(network: str, *, k: int, dynamic: bool, heads: int) -> Callable[..., Network]:
    """The class that `network` names, with the settings that only it takes."""
    makers: dict[str, Callable[..., Network]] = {
        "edgeconv": partial(EdgeConvNet, k=k, dynamic=dynamic),
        "deepsets": DeepSets,
        "transformer": partial(Transformer, heads=heads),
        "gru": GRU,
    }
    if network not in makers:
        raise ValueError(f'network must be one of {", ".join(makers)}, not "{network}"')
    return makers[network]


def _labelled_collection(
    per_node: bool | str, per_edge: bool | str, collections: list[str | None]
) -> str | None:
    """The collection whose nodes or edges have the target. It is `None` if unnamed, or if events have it."""
    if per_node and per_edge:
        raise ValueError("the model learns one target, so set only one of per_node and per_edge")
    if per_edge:
        argument, value = "per_edge", per_edge
    elif per_node:
        argument, value = "per_node", per_node
    else:
        return None
    collection = value if isinstance(value, str) else None
    if collection not in collections:
        raise ValueError(f"{argument}={value!r} must name a collection, or be True with an unnamed one")
    return collection


# The heads' inputs


def _node_head_inputs(labelled: _Encoded, event_states: Tensor) -> Tensor:
    """For each node, its state and that of its event, side by side."""
    return torch.cat([labelled.states, labelled.nodes.spread(event_states)], dim=-1)


def _edge_head_inputs(labelled: _Encoded, event_states: Tensor) -> Tensor:
    """For each edge, the states of its source, its target and its event, and any `edge_attr`."""
    source_states, target_states = labelled.nodes.ends(labelled.states)
    inputs = [source_states, target_states, _spread_to_edges(labelled.nodes, event_states)]
    if labelled.edge_attr is not None:
        inputs.append(labelled.edge_attr)
    return torch.cat(inputs, dim=-1)


def _spread_to_edges(nodes: NodeSet, values: Tensor) -> Tensor:
    """Repeats each event's row of `values`, `[B, W]`, for each of its edges."""
    _, at_targets = nodes.ends(nodes.spread(values))
    return at_targets


def _rate_share(step: int, total_steps: float) -> float:
    """The learning rate at `step`, as a share of the peak rate: a linear warm-up times a half cosine."""
    warm_up_steps = min(total_steps / 10, _MOST_WARM_UP_STEPS)
    warm_up = min(1, (step + 1) / warm_up_steps)
    progress = min(1, step / total_steps)
    decay = (1 + math.cos(math.pi * progress)) / 2
    return warm_up * decay
