"""Checks of a whole recipe, for settings that cannot go together. They need no file."""

from jaggraph._errors import DataError, did_you_mean
from jaggraph._expressions.terms import OF_EDGES, Expression, Kind
from jaggraph._settings.public import LONGEST_AXIS
from jaggraph._settings.recipe import Recipe, Relation, expressions_of

# The tensors that we add to a batch
_OURS = {"entry", "ptr", "batch", "mask", "lengths", "neighbors", "edge_index", "edge_attr", "size"}
# Members of PyG's `Batch` and its stores, which would hide a tensor of the same name.
_PYG = set(
    """apply apply_ clone coalesce concat contiguous cpu cuda debug detach detach_ edge_attrs edge_items
    edge_stores edge_types face from_dict get get_example is_cuda items keys metadata node_attrs node_items
    node_stores node_types num_edge_features num_edge_types num_edges num_faces num_features num_graphs
    num_node_features num_node_types num_nodes pin_memory pop snapshot sort stores subgraph to to_data_list
    to_dict up_to update validate values view""".split()  # noqa: SIM905
)


def check_recipe(recipe: Recipe) -> None:
    _check_names(recipe)
    _check_dense(recipe)
    _check_ends(recipe)
    _check_reindex(recipe)


def _check_names(recipe: Recipe) -> None:
    of_events = [*recipe.event, "weight"] if recipe.weighting else list(recipe.event)
    of_nodes = [name for nodes in recipe.nodes.values() for name in nodes.outputs]
    of_edges = [name for relation in recipe.relations for name in relation.extra]
    # Named collections have stores of their own. So have their relations, except in a dense batch.
    at_the_top = of_events + (list(recipe.nodes) if recipe.named else of_nodes + of_edges)
    edges_share_store = bool(recipe.pads) or not recipe.named

    for name in of_events + of_nodes + of_edges:
        clashes_at_the_top = name in of_events and at_the_top.count(name) > 1
        clashes_in_collection = edges_share_store and name in of_edges and name in of_nodes
        reason = (
            "is used twice among nodes, edges and event"
            if clashes_at_the_top or clashes_in_collection
            else _why_reserved(recipe, name, of_events)
        )
        if reason is not None:
            raise ValueError(f'the tensor name "{name}" {reason}. Choose another.')
    if recipe.named and "entry" in recipe.nodes:
        raise ValueError('nodes: the name "entry" is reserved. Choose another.')
    if not recipe.named and len(recipe.relations) > 1:
        raise ValueError("edges: several relations need named collections, as in nodes={'hit': {...}}")


def _why_reserved(recipe: Recipe, name: str, of_events: list[str]) -> str | None:
    ours = {*_OURS, ""}
    if recipe.has_cell:
        ours.add("edge_shift")
    if recipe.explode:
        ours.add("subentry")
    if name in ours:
        return "is reserved"
    if not recipe.gives_graphs:
        return None
    if name in _PYG or name.startswith("_") or (name in ("x", "pos") and name in of_events):
        return "has a meaning in PyG"
    if "index" in name or "batch" in name:
        return 'contains "index" or "batch", so PyG would increment it when batching'
    return None


def _check_dense(recipe: Recipe) -> None:
    if not recipe.pads:
        return
    for name, pad in recipe.pads.items():
        length = max(pad.length or 0, pad.multiple)
        if length > LONGEST_AXIS:
            raise DataError(
                f"pad: there is not enough memory to pad every event to {length:,} nodes. For length and "
                f"multiple, the limit is {LONGEST_AXIS:,}. To pad to each batch's longest event, unset them."
            )
        sharing = [other for other in recipe.pads if recipe.pads[other] is pad]
        known = [tensor for other in sharing for tensor in recipe.nodes[other].outputs]
        if isinstance(pad.value, dict) and (unknown := pad.value.keys() - known):
            tensor = min(unknown)
            raise ValueError(f'pad.value: {name} has no tensor "{tensor}". {did_you_mean(tensor, known)}')
    ends = [relation.ends for relation in recipe.relations]
    for relation in recipe.relations:
        if ends.count(relation.ends) > 1:
            raise ValueError(f"{relation.argument}: with pad, two relations cannot join the same collections")
    for relation in recipe.relations:
        _check_dense_edges(relation)
        _check_dense_names(recipe, relation)


def _check_dense_edges(relation: Relation) -> None:
    settings = relation.settings
    if settings.k is None:
        if settings.cell is not None:
            raise ValueError(
                f"{relation.argument}: with pad, edges in a cell need k. An atom may have several images of "
                "one neighbour, and adjacency has room for one."
            )
        return
    if settings.undirected:
        raise ValueError(
            f"{relation.argument}: with pad, every node has room for k neighbours, so edges with k cannot be "
            "undirected. Leave out undirected, or give a radius in place of k, or leave out pad."
        )
    if settings.k > LONGEST_AXIS:
        raise ValueError(
            f"{relation.argument}.k: with pad, every node has room for k neighbours, and the limit is "
            f"{LONGEST_AXIS:,}. Use a smaller k."
        )


def _check_dense_names(recipe: Recipe, relation: Relation) -> None:
    """A dense batch keeps a relation's tensors among those of its target, where they must replace none."""
    taken = list(recipe.nodes[relation.target].outputs)
    if not recipe.named:
        taken += recipe.event
    for other in recipe.relations:
        if other.target == relation.target:
            taken += _dense_names(other)
    for name in _dense_names(relation):
        if taken.count(name) > 1:
            raise ValueError(f'{relation.argument} adds the tensor "{name}". Give yours another name.')


def _dense_names(relation: Relation) -> list[str]:
    names = [relation.dense_name, *relation.extra]
    if relation.attr:
        names.append("edge_attr")
    return [name + relation.key.dense_suffix for name in names]


def _check_ends(recipe: Recipe) -> None:
    of_edges = _edge_expressions(recipe)
    for expression in recipe.expressions():
        if expression not in of_edges and expression.term.uses(*OF_EDGES):
            raise ValueError(
                f"{expression}: distance(), source and target stand only in the cut, attr and extra of Edges."
            )


def _check_reindex(recipe: Recipe) -> None:
    of_tensors = set(expressions_of(recipe.event))  # of events and nodes
    for nodes in recipe.nodes.values():
        of_tensors.update(expressions_of(nodes.outputs))
    allowed = of_tensors | _edge_expressions(recipe)
    standardized = {
        expression for output in recipe.standardized.values() for expression in output.expressions
    }

    for expression in recipe.expressions():
        for term in expression.term.uses(Kind.REINDEX):
            collection = term.value
            if expression not in allowed:
                raise ValueError(
                    f"{expression}: reindex stands only in tensors, once the nodes have been chosen."
                )
            if expression in standardized:
                raise ValueError(
                    f"{expression}: standardize would turn the places into other numbers. Use extra."
                )
            means_the_only_one = collection is None and len(recipe.nodes) == 1
            if collection not in recipe.nodes and not means_the_only_one:
                raise ValueError(
                    f"{expression}: reindex needs one collection of nodes, or its name, as in reindex(i, "
                    '"jet"). ' + did_you_mean(collection or "", recipe.nodes)
                )
            pad = recipe.pads.get(recipe.collection(collection))
            is_whole_tensor = term is expression.term and expression in of_tensors
            if pad and pad.side == "left" and not is_whole_tensor:
                raise ValueError(
                    f'{expression}: with side="left", places are known only once the batch is padded, so '
                    "reindex must be the outermost function of a node's or event's tensor. Move the rest "
                    "inside it."
                )


def _edge_expressions(recipe: Recipe) -> set[Expression]:
    return {expression for relation in recipe.relations for expression in relation.edge_expressions()}
