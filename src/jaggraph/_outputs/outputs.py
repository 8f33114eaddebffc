"""One batch's predictions as Arrow rows."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from jaggraph._batch.graphs import is_padded, real_events
from jaggraph._batch.view import BatchView
from jaggraph._errors import did_you_mean
from jaggraph._offsets import Array, offsets_of
from jaggraph._settings.recipe import Recipe, Relation

UNNAMED = "prediction"
_SQUEEZE = (
    " If predict_step calls squeeze(), that drops every axis of length 1, as in a batch of one event. Name "
    "the axis to drop, as in squeeze(-1)."
)
Names = list[str] | dict[str, str]


class Lists(NamedTuple):
    """The outputs that become lists.

    Attributes:
        per_node: The collection of each output with a value for each node.
        per_edge: The relation of each output with a value for each edge.
        ends: The columns of node numbers that go beside those, with their relation and end, 0 or 1.
        shifts: Those of `per_edge` that are the batch's own `edge_shift`.
        per_pair: Those of `per_node` that have a value for each pair of nodes.
        fixed: Whether inner axes are lists of a fixed size, as a format with no nulls needs.
    """

    per_node: dict[str, str]
    per_edge: dict[str, Relation]
    ends: dict[str, tuple[Relation, int]]
    shifts: Collection[str]
    per_pair: Collection[str]
    fixed: bool


def named_relations(recipe: Recipe) -> dict[str, Relation]:
    """The relations by the names that `per_edge` takes."""
    names = [relation.name for relation in recipe.relations]
    # One unnamed `Edges` gives every collection a relation "to". Those go by their collection.
    return {each.name if names.count(each.name) == 1 else each.target: each for each in recipe.relations}


def listed(per_node: Names, per_edge: Names, per_pair: Names, recipe: Recipe, fixed: bool) -> Lists:
    """Checks the writer's arguments against the recipe."""
    relations = named_relations(recipe)
    collections = _owners(per_node, recipe.nodes, "per_node", "nodes", "collection")
    edges = _owners(per_edge, relations, "per_edge", "edges", "relation")
    ends = {
        f"{name if len(relations) > 1 else 'edge'}_{end}": (relations[name], number)
        for name in edges.values()
        for number, end in enumerate(("source", "target"))
    }
    # Without its shift, an edge would not say which image of its neighbour it is.
    shifts = {
        f"{name if len(relations) > 1 else 'edge'}_shift": name
        for name in edges.values()
        if relations[name].settings.cell
    }
    edges = edges | shifts
    pairs = _owners(per_pair, recipe.nodes, "per_pair", "nodes", "collection")
    if pairs and not recipe.pads:
        raise ValueError("per_pair is for [B, L, L, ...], and so needs pad. For graphs, use per_edge.")
    for name in (name for name, count in Counter([*collections, *edges, *pairs]).items() if count > 1):
        raise ValueError(f'"{name}" is in both of two lists, such as per_node and per_edge. Leave it in one.')
    return Lists(
        collections | pairs,
        {output: relations[name] for output, name in edges.items()},
        ends,
        list(shifts),
        pairs,
        fixed,
    )


def _owners(given: Names, known: Collection[str], argument: str, needs: str, kind: str) -> dict[str, str]:
    if not isinstance(given, dict):
        if given and len(known) != 1:
            raise ValueError(f"{argument} needs {needs}; with several {kind}s, give {{output: {kind}}}.")
        return dict.fromkeys(given, next(iter(known), ""))
    if unknown := set(given.values()).difference(known):
        raise ValueError(
            f'{argument}: there is no {kind} "{min(unknown)}". {did_you_mean(min(unknown), known)}'
        )
    return given


def by_name(outputs: Any) -> dict[str, Any]:
    return dict(outputs) if isinstance(outputs, Mapping) else {UNNAMED: outputs}


def to_rows(outputs: Any, batch: Any, recipe: Recipe, lists: Lists) -> Any:
    """A row for each event. Nodes and edges are still in the batch's order and numbers."""
    named = by_name(outputs)
    for name in lists.shifts:
        relation = lists.per_edge[name]
        named[name] = BatchView.of(batch).edges(relation.key)["edge_shift"].int()
    for argument, names in (("per_node", lists.per_node), ("per_edge", lists.per_edge)):
        if absent := names.keys() - named.keys():
            name = min(absent)
            raise ValueError(f'{argument}: predict_step gave no output "{name}". {did_you_mean(name, named)}')
    slots = len(batch["entry"])
    events = real_events(batch) if is_padded(batch) else slots
    numbers = {
        name: batch[name].numpy(force=True)[:events]
        for name in ("entry", "subentry")[: 1 + bool(recipe.explode)]
    }
    edges = {relation.key: _edges(batch, recipe, relation) for relation in lists.per_edge.values()}
    columns = {name: pa.array(values) for name, values in numbers.items()}
    for name, output in named.items():
        values = _numpy(name, output)
        if name not in lists.per_node and name not in lists.per_edge and values.shape[:1] == (slots,):
            values = values[:events]
        if name in numbers or name in lists.ends:
            if not np.array_equal(values, numbers.get(name)):  # type: ignore[arg-type]
                raise ValueError(f'the output name "{name}" is reserved. Choose another.')
        elif name in lists.per_pair:
            columns[name] = _pairs(name, values, _nodes(batch, recipe, lists.per_node[name]))
        elif name in lists.per_node:
            columns[name] = _lists(
                name, values, _nodes(batch, recipe, lists.per_node[name]), "node", lists.fixed
            )
        elif name in lists.per_edge:
            columns[name] = _lists(name, values, edges[lists.per_edge[name].key][0], "edge", lists.fixed)
        elif values.shape[:1] == numbers["entry"].shape:
            columns[name] = _nested(values, lists.fixed)
        else:
            raise _not_per_event(name, list(values.shape), batch)
    for name, (relation, end) in lists.ends.items():
        places, ends = edges[relation.key]
        columns[name] = pa.LargeListArray.from_arrays(places.offsets, ends[end])
    return pa.record_batch(columns)


def _not_per_event(name: str, shape: list[int], batch: Any) -> ValueError:
    """The error for an output whose first axis is not the events, with the causes that its shape allows."""
    events, counts = len(batch["entry"]), []
    if not isinstance(batch, Mapping):
        counts = [each.num_nodes for each in batch.node_stores]
        counts += [each.num_edges for each in batch.edge_stores]
    message = (
        f'the output "{name}" has the shape {shape} for {events} event(s), which must be its first axis.'
    )
    if events == 1:
        message += _SQUEEZE
    if shape and (events != 1 or shape[0] in counts):
        message += f' If it has a value for each node, pass per_node=["{name}"]; for each edge, per_edge.'
    return ValueError(message)


class _Places(NamedTuple):
    """The events' offsets among a batch's nodes or edges; in a dense batch, also which places are real.

    With `fixed_shapes`, `padded` is their number with the padding, which an output may or may not have.
    """

    offsets: Array
    mask: Array | None
    padded: int | None = None


def _nodes(batch: Any, recipe: Recipe, collection: str) -> _Places:
    nodes = batch[collection] if recipe.named else batch
    if not recipe.pads:
        return _Places(BatchView.of(batch).offsets(collection), None, int(nodes["ptr"][-1]))
    mask = nodes["mask"].numpy(force=True)
    return _Places(offsets_of(mask.sum(axis=1)), mask)


def _edges(batch: Any, recipe: Recipe, relation: Relation) -> tuple[_Places, list[Array]]:
    """A relation's places, and each edge's source and target as numbers within its event."""
    sources, targets = (_nodes(batch, recipe, name) for name in relation.ends)
    if sources.mask is not None and targets.mask is not None:
        table = BatchView.of(batch).edges(relation.key)["neighbors"]
        real = (table := table.numpy(force=True)) >= 0
        events, centres, _ = real.nonzero()
        ends = [sources.mask.cumsum(1)[events, table[real]] - 1, targets.mask.cumsum(1)[events, centres] - 1]
        return _Places(offsets_of(real.sum(axis=(1, 2))), real), ends
    index = (batch[relation.key] if recipe.named else batch)["edge_index"].numpy(force=True)
    padded = index.shape[1]
    index = index[:, index[1] < targets.offsets[-1]] if is_padded(batch) else index
    events = targets.offsets.searchsorted(index[1], "right") - 1
    if (np.diff(events) < 0).any():
        raise ValueError(
            "per_edge: the batch's edges are no longer grouped by event, so they cannot be listed."
        )
    offsets = events.searchsorted(np.arange(len(targets.offsets)))
    return _Places(offsets, None, padded), [
        index[0] - sources.offsets[events],
        index[1] - targets.offsets[events],
    ]


def _numpy(name: str, output: Any) -> Array:
    if isinstance(output, np.ndarray):
        return output
    if not isinstance(output, torch.Tensor) or output.is_nested:
        kind = "a nested tensor" if isinstance(output, torch.Tensor) else type(output)
        raise ValueError(
            f'predict_step must give a tensor or a dict of them, but "{name}" is {kind}. Give a ragged '
            "output a value for each node, pair or edge, and name it in per_node, per_pair or per_edge."
        )
    narrow = output.is_floating_point() and output.element_size() < 4
    return (output.float() if narrow else output).numpy(force=True)


def _lists(name: str, values: Array, places: _Places, what: str, fixed: bool) -> Any:
    leading = (int(places.offsets[-1]),) if places.mask is None else places.mask.shape
    if values.shape[:1] == (places.padded,):
        values = values[: leading[0]]
    if values.shape[: len(leading)] != leading:
        raise ValueError(
            f'per_{what}: the output "{name}" has the shape {list(values.shape)}, but one with a value for '
            f"each {what} of this batch begins with {list(leading)}.{_SQUEEZE if 1 in leading else ''}"
        )
    return pa.LargeListArray.from_arrays(
        places.offsets, _nested(values if places.mask is None else values[places.mask], fixed)
    )


def _pairs(name: str, values: Array, places: _Places) -> Any:
    """For each event, a list for each of its nodes, with an item for each of its nodes."""
    assert places.mask is not None
    mask, counts = places.mask[:, :, None] & places.mask[:, None, :], np.diff(places.offsets)
    items = _lists(name, values, _Places(offsets_of(counts.repeat(counts)), mask), "pair", fixed=False)
    return pa.LargeListArray.from_arrays(places.offsets, items)


def _nested(values: Array, fixed: bool) -> Any:
    """Inner axes as lists. For Parquet they are plain, as older readers fail on a null of fixed size."""
    array = pa.array(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(values.shape[:axis]) + 1) * values.shape[axis]
        array = (
            pa.FixedSizeListArray.from_arrays(array, values.shape[axis])
            if fixed
            else pa.LargeListArray.from_arrays(offsets, array)
        )
    return array
