"""One event of a graph or dense batch, as NumPy arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

SOLE = "nodes"
Tables = dict[str, NDArray[Any]]  # tensors by name, each `[nodes or edges, width]`, as int64 or float64


class Links(NamedTuple):
    """The edges of one relation. `pairs`, `[2, E]`, numbers the event's own nodes."""

    source: str
    target: str
    pairs: NDArray[np.int64]
    tensors: Tables


def event_of(batch: Any, index: int, channels_first: bool | None) -> tuple[dict[str, Tables], list[Links]]:
    """Each collection's tensors, and the edges. Tensors that the user added to the batch are included."""
    return _dense(batch, index, channels_first) if isinstance(batch, Mapping) else _graph(batch, index)


def _table(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor.long()).unsqueeze(-1).flatten(1).numpy()


def _rows(store: Any, chosen: torch.Tensor) -> Tables:
    """The `chosen` rows of those tensors of a store that have a row for each of `chosen`."""
    return {
        name: _table(value[chosen.to(value.device)])
        for name, value in store.items()
        if isinstance(value, torch.Tensor) and value.shape[:1] == chosen.shape and name != "edge_index"
    }


def _graph(batch: Any, index: int) -> tuple[dict[str, Tables], list[Links]]:
    named = hasattr(batch, "edge_types")
    stores = dict(batch.node_items()) if named else {SOLE: batch.stores[0]}
    relations = dict(batch.edge_items()) if named else {(SOLE, "to", SOLE): stores[SOLE]}
    links = []
    for (source, _, target), store in relations.items():
        if "edge_index" in store:
            chosen = stores[target].batch[store.edge_index[1]] == index
            firsts = torch.stack([stores[end].ptr[index] for end in (source, target)])
            pairs = store.edge_index[:, chosen] - firsts[:, None]
            links.append(Links(source, target, pairs.cpu().numpy(), _rows(store, chosen)))
    return {name: _rows(store, store.batch == index) for name, store in stores.items()}, links


def _dense(
    batch: Mapping[str, Any], index: int, channels_first: bool | None
) -> tuple[dict[str, Tables], list[Links]]:
    stores = {SOLE: batch} if "mask" in batch else {k: v for k, v in batch.items() if isinstance(v, Mapping)}
    events = {name: {key: tensor[index] for key, tensor in store.items()} for name, store in stores.items()}
    links = [each for target in events for source in events if (each := _neighbors(events, source, target))]
    return {name: _real_nodes(tensors, channels_first) for name, tensors in events.items()}, links


def _real_nodes(tensors: dict[str, torch.Tensor], channels_first: bool | None) -> Tables:
    mask, found = tensors["mask"], {}
    length = len(mask)
    for key, own in tensors.items():
        if own.ndim == 2 and own.shape[1] == length and (channels_first or len(own) != length):
            found[key] = _table(own.T[mask])
        elif own.shape == (length, length) and channels_first is None and length > 1 and key in ("pos", "x"):
            raise ValueError(f"{key} is {length} by {length}. Pass channels_first=True or False.")
        elif own.shape[:1] == (length,):
            found[key] = _table(own[mask])
    return found


def _neighbors(events: dict[str, dict[str, torch.Tensor]], source: str, target: str) -> Links | None:
    suffix, tensors = "" if source == target else f"_{source}", events[target]
    if (neighbors := tensors.get(f"neighbors{suffix}")) is None:
        return None
    real = neighbors >= 0
    # A node's number is its place less the padding before it.
    sources, targets = (events[end]["mask"].cumsum(0) - 1 for end in (source, target))
    pairs = torch.stack([sources[neighbors[real]], targets[real.nonzero()[:, 0]]]).cpu().numpy()
    own = {
        key.removesuffix(suffix): _table(tensor[real])
        for key, tensor in tensors.items()
        if key.endswith(suffix) and tensor.shape[:2] == real.shape
    }
    return Links(source, target, pairs, own)
