"""Works out from a data module what a model takes and gives."""

from collections.abc import Mapping
from typing import Any

from jaggraph import EventDataModule
from jaggraph._settings.recipe import SOLE
from jaggraph.models._batches import as_columns, dotted, edge_columns, features_of, nodes_of


def shapes_of(data: EventDataModule, split: str, per_edge: bool | str | None = None) -> dict[str, Any]:
    """The arguments of `EventModel` that follow from the data's settings and one batch of `split`.

    The target is `edge_label` if there is one and `per_edge` is not False; otherwise it is `y`.
    """
    batch = data.preview(split)
    event = _set(data.hparams.get("event"))
    nodes = _set(data.hparams.get("nodes"))
    named = isinstance(data.num_features, Mapping) and bool(nodes)
    collections: dict[Any, Any] = nodes if named else {None: nodes} if nodes else {}
    tensors = {name: _set(given) | _set(given.get("extra")) for name, given in collections.items()}
    pad = _set(data.hparams.get("pad"))
    transposed = [
        dotted(name, key)
        for name in collections
        for key in ("x", "pos", "y")
        if pad.get(name, pad).get("channels_first") and isinstance(tensors[name].get(key), list)
    ]
    views = {name: nodes_of(batch, name, transposed) for name in collections}
    widths = {name: features_of(view).shape[-1] for name, view in views.items()}
    edge_widths = {
        name: edge_columns(view, "edge_attr").shape[-1]
        for name, view in views.items()
        if "edge_attr" in view.tensors
    }
    shapes: dict[str, Any] = {
        "num_features": widths if named else widths.get(None, 0),
        "event_features": as_columns(batch["features"], 1).shape[1] if "features" in event else 0,
        "edge_features": edge_widths if named else edge_widths.get(None, 0),
        "channels_first": transposed,
    }
    weighed = list(filter(None, [data._catalog.split(split).program.weighted_collection]))
    labelled = [name for name in collections if "y" in tensors[name]]
    with_edge_labels = [name for name, view in views.items() if "edge_label" in view.tensors]
    if with_edge_labels and per_edge is not False:
        name = per_edge if per_edge in with_edge_labels else with_edge_labels[0]
        y = edge_columns(views[name], "edge_label")
        shapes["per_edge"] = name or True
    elif "y" in event:
        y = as_columns(batch["y"], 1)
    elif len(labelled) == 1:
        view = views[labelled[0]]
        y = as_columns(view.tensors["y"], view.axes)
        shapes["per_node"] = labelled[0] or True
        weighed = weighed or [name or SOLE for name in labelled if "weight" in tensors[name]]
        shapes["node_weights"] = weighed == [labelled[0] or SOLE]
    else:
        raise ValueError(
            'the model needs one target called "y": set event.y to a label for each event, '
            "or extra.y in one collection of nodes to a label for each node. For a label on each edge, "
            "set edges.extra.edge_label in the only relation within a collection"
        )
    if (weighed or "weight" in tensors.get(None, ())) and not shapes.get("node_weights"):
        raise ValueError(
            'the nodes have a tensor "weight", which the model can use only if they have its target too. '
            "Give reweight.by a value for each event, or nodes.extra.weight another name."
        )
    if y.is_floating_point():
        shapes |= {"regression": True, "outputs": y.shape[-1]}
    return shapes | {"y_scale": None if shapes.get("per_edge") else scale_of_y(data)}


def scale_of_y(data: EventDataModule) -> dict[str, list[float]] | None:
    """The statistics of the event tensor `y`, if it is standardised."""
    if (None, "y") not in data._catalog.recipe.standardized:
        return None
    mean, std = data.statistics.fitted().scales[None, "y"]
    return {"mean": mean.ravel().tolist(), "std": std.ravel().tolist()}


def _set(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (settings or {}).items() if value is not None}
