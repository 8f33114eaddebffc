"""Works out from a data module what a model takes and gives."""

from collections.abc import Mapping
from typing import Any

from jaggraph import EventDataModule
from jaggraph.models._batches import as_columns, dotted, features_of, nodes_of


def shapes_of(data: EventDataModule, split: str) -> dict[str, Any]:
    """The arguments of `EventModel` that follow from the data's settings and one batch of `split`."""
    batch = data.preview(split)
    event = _set(data.hparams.get("event"))
    nodes = _set(data.hparams.get("nodes"))
    named = isinstance(data.num_features, Mapping) and bool(nodes)
    collections: dict[Any, Any] = nodes if named else {None: nodes} if nodes else {}
    tensors = {name: _set(given) | _set(given.get("extra")) for name, given in collections.items()}
    if "weight" in tensors.get(None, ()):
        raise ValueError(
            'nodes.extra.weight: the model reads "weight" as one per event. Choose another name.'
        )
    pad = _set(data.hparams.get("pad"))
    transposed = [
        dotted(name, key)
        for name in collections
        for key in ("x", "pos", "y")
        if pad.get(name, pad).get("channels_first") and isinstance(tensors[name].get(key), list)
    ]
    views = {name: nodes_of(batch, name, transposed) for name in collections}
    widths = {name: features_of(view).shape[-1] for name, view in views.items()}
    shapes = {
        "num_features": widths if named else widths.get(None, 0),
        "event_features": as_columns(batch["features"], 1).shape[1] if "features" in event else 0,
        "channels_first": transposed,
    }
    labelled = [name for name in collections if "y" in tensors[name]]
    if "y" in event:
        y = as_columns(batch["y"], 1)
    elif len(labelled) == 1:
        view = views[labelled[0]]
        y = as_columns(view.tensors["y"], view.axes)
        shapes["per_node"] = labelled[0] or True
    else:
        raise ValueError(
            'the model needs one target called "y": set event.y to a label for each event, '
            "or extra.y in one collection of nodes to a label for each node"
        )
    if y.is_floating_point():
        shapes |= {"regression": True, "outputs": y.shape[-1]}
    return shapes


def _set(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (settings or {}).items() if value is not None}
