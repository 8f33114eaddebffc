"""Works out from a data module what a model takes and gives."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from jaggraph import EventDataModule
from jaggraph.core import BatchView, Recipe, is_batch
from jaggraph.models._batches import (
    MATRICES,
    NodeSet,
    as_columns,
    dotted,
    edge_columns,
    event_columns,
    features_of,
    name_in_view,
    nodes_of,
)
from jaggraph.models._labels import check_labels

# Each collection's nodes by its name, which is `None` if there is just one and it is unnamed.
NodeSets = Mapping[str | None, NodeSet]


def shapes_of(
    data: EventDataModule, split: str, per_edge: bool | str | None = None, regression: bool | None = None
) -> dict[str, Any]:
    """The arguments of `EventModel` that follow from the data's settings and one batch of `split`.

    The target is `edge_label` if there is one and `per_edge` is not False; otherwise it is `y`. Unless
    `regression` is given, it follows from the target's type.
    """
    if not isinstance(data, EventDataModule):
        raise ValueError(f"for_data takes the EventDataModule, not a {type(data).__name__}.")
    batch = data.preview(split)
    recipe = data.recipe
    if not is_batch(batch, recipe):
        raise ValueError(
            f"the models of jaggraph.models need the batch as the loader lays it out, not this "
            f"{type(batch).__name__}. Unset the batch_transform or augment that makes it, or use a model of "
            "your own."
        )
    view = BatchView.of(batch, recipe.channels_first)
    names = [name if recipe.named else None for name in recipe.nodes]
    collections = {name: nodes_of(view, name) for name in names}
    arguments = _input_arguments(recipe, view, collections)

    reweighted = _reweighted_collection(data, split)
    with_edge_labels = [name for name, nodes in collections.items() if "edge_label" in nodes.edge_tensors]
    # The recipe is asked, since an unnamed collection shares its store with the events, and so their `y`.
    with_node_labels = [name for name in names if _has_node_tensor(recipe, name, "y")]
    checks_labels = split == "train" and not regression
    y: Tensor
    if with_edge_labels and per_edge is not False:
        labelled = with_edge_labels[0]
        if isinstance(per_edge, str) and per_edge in with_edge_labels:
            labelled = per_edge
        y = edge_columns(collections[labelled], "edge_label")
        arguments["per_edge"] = True if labelled is None else labelled
    elif "y" in recipe.event:
        y = event_columns(view, "y")
        if checks_labels:
            check_labels(data, None, y)
    elif len(with_node_labels) == 1:
        (labelled,) = with_node_labels
        nodes = collections[labelled]
        y = as_columns(nodes.node_tensors["y"], nodes.node_axes)
        if checks_labels:
            check_labels(data, name_in_view(labelled), y)
        arguments["per_node"] = True if labelled is None else labelled
        if reweighted is None:
            arguments["node_weights"] = _has_node_tensor(recipe, labelled, "weight")
        else:
            arguments["node_weights"] = reweighted == name_in_view(labelled)
    else:
        others = f" The event tensors are now: {', '.join(recipe.event)}." if recipe.event else ""
        raise ValueError(
            'the model needs one target called "y". For a label on each event, write event={"y": ...}. '
            'For one on each node, put "extra": {"y": ...} in just one collection of nodes. For one on '
            'each edge, put "extra": {"edge_label": ...} in edges, of which a collection may have one '
            f"kind.{others}"
        )

    # The `weight` of an unnamed collection would be taken for that of the events.
    has_unnamed_weight = None in collections and _has_node_tensor(recipe, None, "weight")
    if (reweighted is not None or has_unnamed_weight) and not arguments.get("node_weights"):
        raise ValueError(
            'the nodes have a tensor "weight", which the model can use only if they have its target too. '
            "Give reweight.by a value for each event, or nodes.extra.weight another name."
        )

    if regression is None:
        regression = y.is_floating_point()
    if regression:
        arguments["regression"] = True
        arguments["outputs"] = y.shape[-1]
    arguments["y_scale"] = None if "per_edge" in arguments else scale_of_y(data)
    return arguments


def _input_arguments(recipe: Recipe, view: BatchView, collections: NodeSets) -> dict[str, Any]:
    """The arguments that give the widths of the model's inputs, and their layout."""
    node_widths = {}
    edge_widths = {}
    channels_first = []
    for name, nodes in collections.items():
        node_widths[name] = features_of(nodes).shape[-1]
        if "edge_attr" in nodes.edge_tensors:
            edge_widths[name] = edge_columns(nodes, "edge_attr").shape[-1]
        for tensor in MATRICES:
            if (name_in_view(name), tensor) in recipe.channels_first:
                channels_first.append(dotted(name, tensor))
    return {
        "num_features": node_widths if recipe.named else node_widths.get(None, 0),
        "event_features": event_columns(view, "features").shape[1] if "features" in recipe.event else 0,
        "edge_features": edge_widths if recipe.named else edge_widths.get(None, 0),
        "channels_first": channels_first,
    }


def _has_node_tensor(recipe: Recipe, collection: str | None, tensor: str) -> bool:
    return tensor in recipe.nodes[name_in_view(collection)].outputs


def _reweighted_collection(data: EventDataModule, split: str) -> str | None:
    """The collection whose nodes each get a `weight` from `reweight`, by its name in the recipe."""
    return data.open_split(split).program.weighted_collection


def scale_of_y(data: EventDataModule) -> dict[str, list[float]] | None:
    """The mean and the standard deviation of the event tensor `y`, or `None` if it is not standardised."""
    event_y = (None, "y")  # Statistics are kept by collection and tensor, with `None` for the events.
    if event_y not in data.recipe.standardized:
        return None
    mean, std = data.statistics.fitted().scales[event_y]
    return {"mean": mean.ravel().tolist(), "std": std.ravel().tolist()}
