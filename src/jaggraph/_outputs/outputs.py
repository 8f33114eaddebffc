"""One batch's predictions as Arrow rows."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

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
    view = BatchView.of(batch)
    named = by_name(outputs)
    for name in lists.shifts:
        relation = lists.per_edge[name]
        named[name] = view.edges(relation.key)["edge_shift"].int()
    for argument, names in (("per_node", lists.per_node), ("per_edge", lists.per_edge)):
        if absent := names.keys() - named.keys():
            name = min(absent)
            raise ValueError(f'{argument}: predict_step gave no output "{name}". {did_you_mean(name, named)}')
    slots = len(batch["entry"])
    events = view.num_events
    numbers = {
        name: batch[name].numpy(force=True)[:events]
        for name in ("entry", "subentry")[: 1 + bool(recipe.explode)]
    }
    edges = {relation.key: _edges_by_event(view, relation) for relation in lists.per_edge.values()}
    columns = {name: pa.array(values) for name, values in numbers.items()}
    for name, output in named.items():
        values = _numpy(name, output)
        if name not in lists.per_node and name not in lists.per_edge and values.shape[:1] == (slots,):
            values = values[:events]
        if name in numbers or name in lists.ends:
            if not np.array_equal(values, numbers.get(name)):  # type: ignore[arg-type]
                raise ValueError(f'the output name "{name}" is reserved. Choose another.')
        elif name in lists.per_pair:
            columns[name] = _pair_lists(name, values, view, lists.per_node[name])
        elif name in lists.per_node:
            collection = lists.per_node[name]
            items = _nested(_real_nodes(name, values, view, collection), lists.fixed)
            columns[name] = pa.LargeListArray.from_arrays(view.offsets(collection), items)
        elif name in lists.per_edge:
            relation = lists.per_edge[name]
            offsets = edges[relation.key].offsets
            items = _nested(_real_edges(name, values, view, relation, int(offsets[-1])), lists.fixed)
            columns[name] = pa.LargeListArray.from_arrays(offsets, items)
        elif values.shape[:1] == numbers["entry"].shape:
            columns[name] = _nested(values, lists.fixed)
        else:
            raise _not_per_event(name, list(values.shape), view)
    for name, (relation, end) in lists.ends.items():
        offsets, ends = edges[relation.key]
        columns[name] = pa.LargeListArray.from_arrays(offsets, ends[end])
    return pa.record_batch(columns)


def _not_per_event(name: str, shape: list[int], view: BatchView) -> ValueError:
    """The error for an output whose first axis is not the events, with the causes that its shape allows."""
    events, counts = len(view.batch["entry"]), []
    if not view.is_dense:
        counts = [view.nodes(collection).num_nodes for collection in view.collections]
        counts += [view.edges(key).num_edges for key in view.relations]
    message = (
        f'the output "{name}" has the shape {shape} for {events} event(s), which must be its first axis.'
    )
    if events == 1:
        message += _SQUEEZE
    if shape and (events != 1 or shape[0] in counts):
        message += f' If it has a value for each node, pass per_node=["{name}"]; for each edge, per_edge.'
    return ValueError(message)


class _EventEdges(NamedTuple):
    """A relation's real edges: each event's `offsets` among them, `[B + 1]`, and their `ends`, `[2, E]`."""

    offsets: Array
    ends: Array


def _edges_by_event(view: BatchView, relation: Relation) -> _EventEdges:
    edges = view.edge_list(relation.key)
    if (np.diff(edges.events) < 0).any():
        raise ValueError(
            "per_edge: the batch's edges are no longer grouped by event, so they cannot be listed."
        )
    offsets = edges.events.searchsorted(np.arange(view.num_events + 1))
    return _EventEdges(offsets, edges.ends)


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


def _real_nodes(name: str, values: Array, view: BatchView, collection: str) -> Array:
    """The rows of a `per_node` output that are not padding, `[N, ...]`."""
    mask = view.node_mask(collection)
    if mask is not None and _begins_with(values, mask.shape):
        return view.real(collection, values)
    _check_unpadded(name, values, "node", mask, int(view.offsets(collection)[-1]))
    return values


def _real_edges(name: str, values: Array, view: BatchView, relation: Relation, count: int) -> Array:
    """The rows of a `per_edge` output that are not padding, `[count, ...]`."""
    mask = view.edge_mask(relation.key)
    if mask is not None and _begins_with(values, mask.shape):
        return view.real_edges(relation.key, values)
    _check_unpadded(name, values, "edge", mask, count)
    return values


def _check_unpadded(name: str, values: Array, item: str, mask: torch.Tensor | None, count: int) -> None:
    """Raises unless an output that is not laid out like `mask` has a row for each of `count` real items.

    Only graphs allow that: with `fixed_shapes`, the model may have dropped the padding itself.
    """
    is_dense = mask is not None and mask.ndim > 1
    if mask is not None and is_dense:
        raise _wrong_shape(name, values, item, mask.shape)
    if not _begins_with(values, [count]):
        raise _wrong_shape(name, values, item, [count])


def _pair_lists(name: str, values: Array, view: BatchView, collection: str) -> Any:
    """`[B, L, L, ...]` as lists: each event has a list for each of its nodes, with an item for each node."""
    mask = view.node_mask(collection)
    assert mask is not None
    is_real = mask.numpy(force=True)
    is_real_pair = is_real[:, :, None] & is_real[:, None, :]
    if not _begins_with(values, is_real_pair.shape):
        raise _wrong_shape(name, values, "pair", is_real_pair.shape)
    offsets = view.offsets(collection)
    node_counts = np.diff(offsets)
    pairs_per_node = node_counts.repeat(node_counts)
    items = _nested(values[is_real_pair], False)
    node_lists = pa.LargeListArray.from_arrays(offsets_of(pairs_per_node), items)
    return pa.LargeListArray.from_arrays(offsets, node_lists)


def _begins_with(values: Array, axes: Sequence[int]) -> bool:
    return values.shape[: len(axes)] == tuple(axes)


def _wrong_shape(name: str, values: Array, item: str, expected: Sequence[int]) -> ValueError:
    message = (
        f'per_{item}: the output "{name}" has the shape {list(values.shape)}, but one with a value for '
        f"each {item} of this batch begins with {list(expected)}."
    )
    if 1 in expected:
        message += _SQUEEZE
    return ValueError(message)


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
