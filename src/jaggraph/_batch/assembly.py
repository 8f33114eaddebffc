"""The steps from a flat to the batch that a model gets:

nodes -> augment -> edges -> graph_transform -> the padding of fixed_shapes -> batch_transform
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import torch

from jaggraph._batch import graphs
from jaggraph._batch.augmenting import augmented
from jaggraph._batch.cached_edges import cached_edges
from jaggraph._batch.dense import to_dense
from jaggraph._batch.each_graph import on_each_graph
from jaggraph._batch.edges import KnownEdges, add_edges, real_nodes
from jaggraph._batch.fixed import FixedShapes, pad_graph
from jaggraph._batch.node_origins import NEW, NodeTracker
from jaggraph._batch.outline import KEYS, NodeOrigins, Outline, Outlined, Outlining, skeleton
from jaggraph._batch.stored_edges import following_nodes, stored_edges
from jaggraph._batch.user_code import batch_name, running
from jaggraph._batch.view import BatchView, distinct_views
from jaggraph._offsets import Array
from jaggraph._prepare.edges import EdgeValues
from jaggraph._prepare.flat import Flat, concatenated
from jaggraph._prepare.pipeline import prepare
from jaggraph._prepare.program import Fitted, Program
from jaggraph._settings.recipe import Relation
from jaggraph._settings.user_functions import NO_FUNCTIONS, BatchFunctions

_TREAT_ALIKE = "Treat all of a node's tensors alike, also those that you did not ask for, as subgraph does."


class Assembly(NamedTuple):
    """How batches are put together, besides what the recipe says.

    Attributes:
        shapes: With `fixed_shapes`, what a batch is padded to.
        defer: Leave the edges that are `on_device` to `device.move`.
        outlining: If it is set, each batch comes as an `Outlined`.
    """

    functions: BatchFunctions = NO_FUNCTIONS
    shapes: FixedShapes | None = None
    defer: bool = False
    outlining: Outlining | None = None


PLAIN = Assembly()


def one_batch(chunks: Iterable[ak.Array], program: Program, fitted: Fitted, how: Assembly = PLAIN) -> Any:
    """All the events of one or more chunks as a batch, which shares no memory with them."""
    flats = [flat for chunk in chunks for flat in prepare(chunk, program, fitted)]
    # A flat's tensors are new arrays, but what it carries to the edges may be a view of a column.
    is_ready = len(flats) == 1 and not flats[0].edges
    return assemble(flats[0] if is_ready else concatenated(flats), program, how)


def assemble(flat: Flat, program: Program, how: Assembly = PLAIN, seed: int = 0) -> Any:
    """The batch of a flat's events. `seed` decides the random numbers of the user's functions."""
    flat = program.with_positions(flat)
    batch = _with_stored_edges(flat, program)
    if not (how.functions or how.shapes or how.outlining or program.recipe.relations):
        return batch

    steps = _Steps(batch, flat, program, how, seed)
    steps.augment()
    steps.add_edges()
    steps.graph_transform()
    origins = steps.origins_for_writer()
    steps.pad()
    outline = steps.outline(origins)
    steps.batch_transform()
    return steps.batch if outline is None else Outlined(steps.batch, outline)


def _with_stored_edges(flat: Flat, program: Program) -> Any:
    """A batch of the nodes and the event tensors. A graph also has the edges that are stored in the file."""
    recipe = program.recipe
    if not recipe.gives_graphs:
        return to_dense(flat, program)
    batch = graphs.to_graph(flat, recipe.named)
    for relation in recipe.relations:
        if relation.index:
            edges, tensors = stored_edges(flat, program, relation)
            node_offsets = [flat.nodes[end].offsets for end in relation.ends]
            graphs.set_edges(
                batch, relation.key, {"edge_index": edges.index, **tensors}, edges.ptr, node_offsets
            )
    return batch


class _Steps:
    """One batch on its way through the steps.

    Attributes:
        batch: What the latest step gave. A function may return several batches, as for contrastive training.
    """

    def __init__(self, batch: Any, flat: Flat, program: Program, how: Assembly, seed: int) -> None:
        self.batch = batch
        self._flat = flat
        self._program = program
        self._recipe = recipe = program.recipe
        self._how = how
        self._seed = seed
        self._views = [BatchView.of(batch, recipe.channels_first)]
        self._relations = [each for each in recipe.relations if not (how.defer and each.settings.on_device)]

        # The batch shares the flat's memory, and a function may write to it. So these are taken now.
        functions = how.functions
        self._entries = flat.event["entry"].copy() if functions else flat.event["entry"]
        self._keys = self._copied_keys()
        self._stored = {
            relation.key: stored_edges(flat, program, relation)
            for relation in recipe.relations
            if relation.index and not self._is_there_from_the_start(relation)
        }
        self._first_skeleton = self._skeleton() if functions.augment else None

        # The collections whose nodes must be followed through the functions
        self._for_edges: set[str] = set()
        if functions.augment:
            for relation in filter(self._follows_nodes, recipe.relations):
                self._for_edges.update(relation.ends)
        self._for_writer: set[str] = set()
        if how.outlining and (functions.augment or functions.graph_transform):
            self._for_writer.update(how.outlining.collections)
        self._offsets = {name: flat.nodes[name].offsets.copy() for name in self._for_writer}
        self._tracker = NodeTracker(self._views[0], recipe, self._for_edges | self._for_writer)

    def _is_there_from_the_start(self, relation: Relation) -> bool:
        return bool(relation.index) and self._recipe.gives_graphs

    def _follows_nodes(self, relation: Relation) -> bool:
        """Whether the relation must know which node is which after `augment`."""
        names_nodes = bool(relation.index) or relation.has_expressions
        return names_nodes and not self._is_there_from_the_start(relation)

    def _copied_keys(self) -> dict[str, torch.Tensor]:
        """For an outline, the tensors that tell the events of the first batch."""
        if self._how.outlining is None or not self._views:
            return {}
        tensors = {name: self._views[0].event_tensor(name) for name in KEYS}
        return {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}

    def _skeleton(self) -> Any:
        outlining = self._how.outlining
        return None if outlining is None else skeleton(self._views[0].batch, self._keys, outlining.with_edges)

    def augment(self) -> None:
        functions = self._how.functions.augment
        if not functions:
            return
        generator = torch.Generator().manual_seed(self._seed)
        with running("augment", self._entries, self._seed):
            for function, takes_generator in zip(functions, self._how.functions.takes_generator, strict=True):
                its_generator = generator if takes_generator else None
                self.batch = augmented(self.batch, function, its_generator, self._recipe, self._flat)
        self._views = distinct_views(self.batch, self._recipe)
        self._keys |= self._copied_keys()

        how = self._how
        if not self._views and (self._relations or how.functions.graph_transform):
            raise ValueError(
                "augment must return the batch, or a list or dict of batches, to add edges to or for "
                f"graph_transform. For {batch_name(self._entries)}, it returned {type(self.batch).__name__}. "
                "For a batch of another kind, use batch_transform."
            )
        self._refuse_own_edges()

    def _refuse_own_edges(self) -> None:
        """Raises if `augment` has made edges that the search would replace."""
        for view in self._views:
            for relation in self._recipe.relations:
                if not self._is_there_from_the_start(relation) and view.has_built(relation):
                    tensor = relation.dense_name if view.is_dense else "edge_index"
                    raise ValueError(
                        f'augment sets "{tensor}", but {relation.argument} is built after it and would '
                        f"replace that. Unset {relation.argument} to keep your own edges, or give them "
                        "another name."
                    )

    def add_edges(self) -> None:
        """Adds the edges that waited for `augment`, and what depends on the positions."""
        for view in self._views:
            origins = {name: self._tracker.origins(view, name) for name in self._for_edges}
            self._tracker.remove(view, self._for_edges - self._for_writer)
            nodes = real_nodes(view, self._relations)
            for relation in self._relations:
                of_ends = self._origins_of_ends(relation, origins)
                known = self._known_edges(view, relation, of_ends)
                values = None
                if relation.has_expressions:
                    values = EdgeValues(self._program, relation, self._flat, of_ends)
                add_edges(view, relation, nodes, values, known)

    def _origins_of_ends(
        self, relation: Relation, origins: dict[str, Array | None]
    ) -> tuple[Array, Array] | None:
        """Those of the sources and of the targets, if `augment` has run and the relation needs them."""
        if not (origins and self._follows_nodes(relation)):
            return None
        sources, targets = (origins[end] for end in relation.ends)
        if sources is None or targets is None or (not relation.index and (NEW in sources or NEW in targets)):
            where_to_add = "graph_transform" if self._recipe.gives_graphs else "batch_transform"
            raise ValueError(
                f"{relation.argument}: augment added nodes to {batch_name(self._entries)}, or dropped or "
                f"moved them tensor by tensor, so the edges no longer know their source and target. "
                f"{_TREAT_ALIKE} Add nodes in {where_to_add}."
            )
        return sources, targets

    def _known_edges(
        self, view: BatchView, relation: Relation, origins: tuple[Array, Array] | None
    ) -> KnownEdges | None:
        if relation.key not in self._stored:
            return cached_edges(self._flat, relation) if self._flat.edges else None
        stored = self._stored[relation.key]
        if origins is None:
            return stored
        return following_nodes(stored, origins, [view.offsets(end) for end in relation.ends], relation)

    def graph_transform(self) -> None:
        functions = self._how.functions.graph_transform
        if not functions:
            return
        results = {}
        with running("graph_transform", self._entries, self._seed):
            for view in self._views:
                results[id(view.batch)] = on_each_graph(view.batch, functions, "graph_transform")
        self.batch = graphs.replaced(self.batch, results)
        self._views = distinct_views(self.batch, self._recipe)

    def origins_for_writer(self) -> dict[str, NodeOrigins]:
        """Where the nodes came from, for the collections in which that is not plain."""
        changed = {}
        for name in self._for_writer:
            numbers = self._tracker.origins(self._views[0], name) if len(self._views) == 1 else None
            if numbers is None:
                raise ValueError(
                    f"PredictionWriter cannot tell which node is which in {batch_name(self._entries)}, after "
                    f"augment or graph_transform. Return one batch with the same collections. {_TREAT_ALIKE}"
                )
            if not np.array_equal(numbers, np.arange(self._offsets[name][-1])):
                changed[name] = NodeOrigins(self._offsets[name], numbers)
        for view in self._views:
            self._tracker.remove(view, self._for_writer)
        return changed

    def pad(self) -> None:
        shapes = self._how.shapes
        if shapes is None:
            return
        for view in self._views:
            if self._how.functions.graph_transform:
                graphs.set_augmented(view.batch)
            pad_graph(view, self._recipe, shapes, self._relations, self._program.weighted_collection)

    def outline(self, origins: dict[str, NodeOrigins]) -> Outline | None:
        if self._how.outlining is None:
            return None
        # If `augment` has returned a tuple of tensors, say, the batch that it was given counts.
        return Outline(self._skeleton() if self._views else self._first_skeleton, origins)

    def batch_transform(self) -> None:
        functions = self._how.functions.batch_transform
        if not functions:
            return
        with running("batch_transform", self._entries, self._seed):
            for function in functions:
                self.batch = function(self.batch)
                if self.batch is None:
                    raise ValueError("batch_transform returned None. It must return what the model gets.")
