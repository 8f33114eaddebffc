"""Turns what `predict_step` returns for one batch into Arrow rows, one for each event."""

import inspect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import Trainer

from jaggraph.core import (
    Array,
    BatchView,
    DenseView,
    NodeOrigins,
    Outlined,
    Recipe,
    Relation,
    did_you_mean,
    offsets_of,
    through_batch_hooks,
)

# The outputs in `per_node` or `per_edge`: a list, or each with its collection or relation.
OutputNames = list[str] | dict[str, str]
# Those in `per_pair` may each have two collections.
PairNames = list[str] | dict[str, str | tuple[str, str]]

_LONE_OUTPUT = "prediction"  # the name of a tensor that comes without a dict
_SQUEEZE_ADVICE = (
    " If predict_step calls squeeze(), that drops every axis of length 1, as in a batch of one event. Name "
    "the axis to drop, as in squeeze(-1)."
)


# The writer's arguments


class EdgeEnd(NamedTuple):
    """The source (`side` 0) or the target (`side` 1) of a relation's edges."""

    relation: Relation
    side: int

    @property
    def collection(self) -> str:
        return self.relation.ends[self.side]


class ListedOutputs(NamedTuple):
    """The outputs that become lists, and the columns that the writer adds beside them.

    Attributes:
        per_node: The collection of each output with a value for each node, or of a pair's first node.
        per_pair: For those of `per_node` that have a value for each pair, the collection of its second node.
        per_edge: The relation of each output with a value for each edge.
        shifts: Those of `per_edge` that are the batch's own `edge_shift`.
        ends: The columns of node numbers that go beside the outputs in `per_edge`.
    """

    per_node: dict[str, str]
    per_pair: dict[str, str]
    per_edge: dict[str, Relation]
    shifts: Collection[str]
    ends: dict[str, EdgeEnd]

    @property
    def collections(self) -> set[str]:
        """Those whose nodes are put back into the file's order."""
        of_edges = [end.collection for end in self.ends.values()]
        return {*self.per_node.values(), *self.per_pair.values(), *of_edges}


def listed_outputs(
    per_node: OutputNames, per_edge: OutputNames, per_pair: PairNames, recipe: Recipe
) -> ListedOutputs:
    """Checks the writer's arguments against the recipe, and finds each output's collection or relation."""
    relations = recipe.named_relations
    node_outputs = _owners(per_node, recipe.nodes, "per_node", needs="nodes", kind="collection")
    edge_owners = _owners(per_edge, relations, "per_edge", needs="edges", kind="relation")
    pair_outputs, second_collections = (
        _owners(_one_side(per_pair, side), recipe.nodes, "per_pair", needs="nodes", kind="collection")
        for side in (0, 1)
    )
    if pair_outputs and not recipe.pads:
        raise ValueError("per_pair is for [B, L, L, ...], and so needs pad. For graphs, use per_edge.")

    ends = {}
    shifts = {}
    for relation_name in edge_owners.values():
        relation = relations[relation_name]
        prefix = relation_name if len(relations) > 1 else "edge"
        ends[f"{prefix}_source"] = EdgeEnd(relation, side=0)
        ends[f"{prefix}_target"] = EdgeEnd(relation, side=1)
        # Without its shift, an edge would not say which image of its neighbour it is.
        if relation.settings.cell:
            shifts[f"{prefix}_shift"] = relation
    edge_outputs = {output: relations[name] for output, name in edge_owners.items()} | shifts

    counts = Counter([*node_outputs, *edge_outputs, *pair_outputs])
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise ValueError(
            f'"{repeated[0]}" is in both of two lists, such as per_node and per_edge. Leave it in one.'
        )
    return ListedOutputs(
        per_node=node_outputs | pair_outputs,
        per_pair=second_collections,
        per_edge=edge_outputs,
        shifts=list(shifts),
        ends=ends,
    )


def _one_side(per_pair: PairNames, side: int) -> OutputNames:
    """Each output with the collection of its first (`side` 0) or its second (`side` 1) axis of nodes."""
    if isinstance(per_pair, list):
        return per_pair
    return {name: given if isinstance(given, str) else given[side] for name, given in per_pair.items()}


def _owners(
    given: OutputNames, known: Collection[str], argument: str, needs: str, kind: str
) -> dict[str, str]:
    """Each output with its collection or relation, which is one of `known`. The rest words the errors."""
    if not given:
        return {}
    if isinstance(given, dict):
        unknown = set(given.values()).difference(known)
        if unknown:
            name = min(unknown)
            raise ValueError(f'{argument}: there is no {kind} "{name}". {did_you_mean(name, known)}')
        return given
    if len(known) != 1:
        raise ValueError(f"{argument} needs {needs}; with several {kind}s, give {{output: {kind}}}.")
    (owner,) = known
    return dict.fromkeys(given, owner)


# A batch's outputs


def outputs_by_name(outputs: Any) -> dict[str, Any]:
    """What `predict_step` returned, as a new dict."""
    return dict(outputs) if isinstance(outputs, Mapping) else {_LONE_OUTPUT: outputs}


class _EventEdges(NamedTuple):
    """A relation's real edges.

    Attributes:
        offsets: Where each event's edges begin, `[B + 1]`.
        ends: The source and the target of each edge, `[2, E]`, numbered within its event.
    """

    offsets: Array
    ends: Array


class RowMaker:
    """Makes the Arrow rows of a batch's outputs. Nodes have the order and numbers that `Nodes` gave them.

    Args:
        fixed_sizes: Whether inner axes become lists of a fixed size, as a format with no nulls needs.

    Attributes:
        key_columns: The first columns, which tell the event: `entry`, and with `explode` also `subentry`.
    """

    def __init__(self, recipe: Recipe, listed: ListedOutputs, fixed_sizes: bool) -> None:
        self._recipe = recipe
        self._listed = listed
        self._fixed_sizes = fixed_sizes
        self.key_columns = ["entry", "subentry"] if recipe.explode else ["entry"]

    def rows(self, outputs: Any, view: BatchView, origins: Mapping[str, NodeOrigins]) -> Any:
        """A record batch of the real events, with the key columns, the outputs and the edges' ends.

        Args:
            origins: For each collection whose nodes the user's functions have changed, which node is which.
        """
        listed = self._listed
        for relation in listed.per_edge.values():
            if not view.has_built(relation):
                raise ValueError(
                    f"per_edge: the batch that predict_step got has no edges of {relation.argument}. If they "
                    "are built on_device, a hook must leave the batch's layout as it is. Or unset on_device."
                )
        named_outputs = outputs_by_name(outputs)
        for name in listed.shifts:
            named_outputs[name] = view.edges(listed.per_edge[name].key)["edge_shift"].int()
        _check_present("per_node", listed.per_node, named_outputs)
        _check_present("per_edge", listed.per_edge, named_outputs)

        keys = {name: view.batch[name].numpy(force=True)[: view.num_events] for name in self.key_columns}
        edges = {
            relation.key: _edges_by_event(view, relation, origins) for relation in listed.per_edge.values()
        }
        columns = {name: pa.array(values) for name, values in keys.items()}
        for name, output in named_outputs.items():
            values = _to_numpy(name, output)
            if name in keys or name in listed.ends:
                # A model may pass `entry` on as it is.
                if name not in keys or not np.array_equal(_without_padded_events(values, view), keys[name]):
                    raise ValueError(f'the output name "{name}" is reserved. Choose another.')
            elif name in listed.per_pair:
                collections = (listed.per_node[name], listed.per_pair[name])
                if origins.keys() & collections:
                    raise ValueError("per_pair: augment has changed the nodes, so pairs cannot be put back.")
                columns[name] = _pair_column(name, values, view, collections)
            elif name in listed.per_node:
                columns[name] = self._node_column(name, values, view, origins.get(listed.per_node[name]))
            elif name in listed.per_edge:
                offsets = edges[listed.per_edge[name].key].offsets
                columns[name] = self._edge_column(name, values, view, offsets)
            else:
                columns[name] = self._event_column(name, values, view)
        for name, end in listed.ends.items():
            event_edges = edges[end.relation.key]
            columns[name] = pa.LargeListArray.from_arrays(event_edges.offsets, event_edges.ends[end.side])
        return pa.record_batch(columns)

    def predict_rows(self, trainer: Trainer, outlined: Outlined) -> Any:
        """The `rows` of a batch that is not the loader's. This calls `predict_step` as Lightning would."""
        model = trainer.lightning_module
        precision = trainer.precision_plugin
        takes_batch_index = len(inspect.signature(model.predict_step).parameters) > 1
        more_arguments = [0] if takes_batch_index else []
        was_training = {module: module.training for module in model.modules()}
        try:
            batch = through_batch_hooks(trainer, outlined.batch)
            with torch.no_grad(), precision.predict_step_context():
                outputs = model.eval().predict_step(batch, *more_arguments)
        finally:
            for module, training in was_training.items():
                module.training = training
        outline = outlined.outline
        return self.rows(outputs, outline.view(batch, self._recipe), outline.origins)

    def _event_column(self, name: str, values: Array, view: BatchView) -> Any:
        values = _without_padded_events(values, view)
        if not _begins_with(values, [view.num_events]):
            raise _not_per_event(name, list(values.shape), view)
        return _to_arrow(values, self._fixed_sizes)

    def _node_column(self, name: str, values: Array, view: BatchView, origins: NodeOrigins | None) -> Any:
        collection = self._listed.per_node[name]
        offsets = view.offsets(collection)
        mask = view.node_mask(collection)
        if _has_padding(name, values, "node", view, mask, num_real=int(offsets[-1])):
            values = view.real(collection, values)
        items = _to_arrow(values, self._fixed_sizes)
        if origins is None:
            return pa.LargeListArray.from_arrays(offsets, items)

        # A node that was dropped gets a null, one that was added is left out, and of copies the last counts.
        _check_same_events(view, collection, origins)
        places = np.full(origins.offsets[-1], -1)
        old_nodes = np.flatnonzero(origins.numbers >= 0)
        places[origins.numbers[old_nodes]] = old_nodes
        return pa.LargeListArray.from_arrays(origins.offsets, items.take(pa.array(places, mask=places < 0)))

    def _edge_column(self, name: str, values: Array, view: BatchView, offsets: Array) -> Any:
        key = self._listed.per_edge[name].key
        mask = view.edge_mask(key)
        if _has_padding(name, values, "edge", view, mask, num_real=int(offsets[-1])):
            values = view.real_edges(key, values)
        return pa.LargeListArray.from_arrays(offsets, _to_arrow(values, self._fixed_sizes))


def _pair_column(name: str, values: Array, view: BatchView, collections: tuple[str, str]) -> Any:
    """`[B, L_first, L_second, ...]` as a list for each first node, with an item for each second node."""
    assert isinstance(view, DenseView)
    first_mask, second_mask = (view.host_mask(collection) for collection in collections)
    shape = (*first_mask.shape, second_mask.shape[1])
    if not _begins_with(values, shape):
        raise _wrong_shape(name, values, "pair", shape)
    is_real_pair = first_mask[:, :, None] & second_mask[:, None, :]
    first_offsets, second_offsets = (view.offsets(collection) for collection in collections)
    pairs_per_node = np.diff(second_offsets).repeat(np.diff(first_offsets))
    items = _to_arrow(values[is_real_pair], fixed_sizes=False)
    node_lists = pa.LargeListArray.from_arrays(offsets_of(pairs_per_node), items)
    return pa.LargeListArray.from_arrays(first_offsets, node_lists)


def _edges_by_event(view: BatchView, relation: Relation, origins: Mapping[str, NodeOrigins]) -> _EventEdges:
    edges = view.edge_list(relation.key)
    if (np.diff(edges.events) < 0).any():
        raise ValueError(
            "per_edge: the batch's edges are no longer grouped by event, so they cannot be listed."
        )
    offsets = edges.events.searchsorted(np.arange(view.num_events + 1))
    ends = edges.ends.copy()
    for side, collection in enumerate(relation.ends):
        if collection in origins:
            _check_same_events(view, collection, origins[collection])
            old_offsets, numbers = origins[collection]
            in_batch = view.offsets(collection)[edges.events] + ends[side]
            ends[side] = numbers[in_batch] - old_offsets[edges.events]  # It is negative for a new node.
    return _EventEdges(offsets, ends)


def _check_same_events(view: BatchView, collection: str, origins: NodeOrigins) -> None:
    """Raises unless the batch has the nodes that `origins` tells of, each in the event that it came from."""
    offsets = view.offsets(collection)
    if len(offsets) == len(origins.offsets) and offsets[-1] == len(origins.numbers):
        events_now = np.arange(view.num_events).repeat(np.diff(offsets))
        events_before = origins.offsets.searchsorted(origins.numbers, "right") - 1
        if ((events_now == events_before) | (origins.numbers < 0)).all():
            return
    raise ValueError(
        "per_node and per_edge: the batch's nodes cannot be put back, since its events were dropped or "
        "mixed, or its nodes were changed in batch_transform or a hook. Change nodes in graph_transform."
    )


def _without_padded_events(values: Array, view: BatchView) -> Array:
    """Drops the rows of the events that `fixed_shapes` added, unless the model has dropped them."""
    mask = view.event_mask
    if mask is not None and _begins_with(values, mask.shape):
        return values[: view.num_events]
    return values


def _has_padding(
    name: str, values: Array, item: str, view: BatchView, mask: torch.Tensor | None, num_real: int
) -> bool:
    """Whether an output for each node or edge is laid out like `mask`, or has just the real ones.

    It is an error if it is neither. Only graphs have the choice: with `fixed_shapes`, the model may have
    dropped the padding itself.
    """
    if mask is not None:
        if _begins_with(values, mask.shape):
            return True
        if view.is_dense:
            raise _wrong_shape(name, values, item, mask.shape)
    if not _begins_with(values, [num_real]):
        raise _wrong_shape(name, values, item, [num_real])
    return False


def _begins_with(values: Array, axes: Sequence[int]) -> bool:
    return values.shape[: len(axes)] == tuple(axes)


def _to_numpy(name: str, output: Any) -> Array:
    """An output on the CPU. Floats of fewer than 32 bits become float32."""
    if isinstance(output, np.ndarray):
        return output
    if not isinstance(output, torch.Tensor) or output.is_nested:
        kind = "a nested tensor" if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
        raise ValueError(
            f'predict_step must give a tensor or a dict of them, but "{name}" is {kind}. Return a dict with '
            "a key for each column. If an output has a value for each node, pair or edge, give it as one "
            "tensor, and name it in per_node, per_pair or per_edge."
        )
    if output.is_floating_point() and output.element_size() < torch.float32.itemsize:
        output = output.float()
    values: Array = output.numpy(force=True)
    return values


def _to_arrow(values: Array, fixed_sizes: bool) -> Any:
    """An array whose inner axes are lists.

    For Parquet those are plain lists, as older readers fail on a null of a fixed size.
    """
    array = pa.array(values.reshape(-1))
    for axis in reversed(range(1, values.ndim)):
        size = values.shape[axis]
        if fixed_sizes:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            num_lists = np.prod(values.shape[:axis])
            array = pa.LargeListArray.from_arrays(np.arange(num_lists + 1) * size, array)
    return array


# Errors


def _check_present(argument: str, names: Collection[str], outputs: Mapping[str, Any]) -> None:
    absent = set(names).difference(outputs)
    if absent:
        name = min(absent)
        raise ValueError(f'{argument}: predict_step gave no output "{name}". {did_you_mean(name, outputs)}')


def _wrong_shape(name: str, values: Array, item: str, expected: Sequence[int]) -> ValueError:
    """The error for an output that lacks a value for each `item`: "node", "edge" or "pair"."""
    message = (
        f'per_{item}: the output "{name}" has the shape {list(values.shape)}, but one with a value for '
        f"each {item} of this batch begins with {list(expected)}."
    )
    if 1 in expected:
        message += _SQUEEZE_ADVICE
    return ValueError(message)


def _not_per_event(name: str, shape: list[int], view: BatchView) -> ValueError:
    """The error for an output whose first axis is not the events, with the causes that its shape allows."""
    num_events = len(view.batch["entry"])
    message = (
        f'the output "{name}" has the shape {shape} for {num_events} event(s), which must be its first axis.'
    )
    if num_events == 1:
        message += _SQUEEZE_ADVICE
    elif not shape:
        message += ' Return a value for each event; for a loss, pass reduction="none".'
    if shape and (num_events != 1 or shape[0] in _node_and_edge_counts(view)):
        message += f' If it has a value for each node, pass per_node=["{name}"]; for each edge, per_edge.'
    return ValueError(message)


def _node_and_edge_counts(view: BatchView) -> list[int]:
    """The lengths that the first axis of a graph's node or edge tensor can have."""
    if view.is_dense:
        return []
    node_counts = [view.nodes(collection).num_nodes for collection in view.collections]
    edge_counts = [view.edges(key).num_edges for key in view.relations]
    return node_counts + edge_counts
