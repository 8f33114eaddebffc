"""What can be wrong with a recipe as a whole, whatever the files hold."""

from jaggraph._errors import did_you_mean
from jaggraph._expressions.terms import ENDS
from jaggraph._recipe.recipe import Recipe, expressions_of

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
    top = [*recipe.event, *(["weight"] if recipe.weighting else [])]
    tensors = [name for nodes in recipe.nodes.values() for name in nodes.outputs]
    of_edges = [name for relation in recipe.relations for name in relation.extra]
    beside = list(recipe.nodes) if recipe.named else tensors + of_edges
    shares_store = recipe.pads or not recipe.named  # whether edge tensors stand beside node tensors
    graph = bool(recipe.nodes) and not recipe.pads
    for name in top + tensors + of_edges:
        if (name in top and (top + beside).count(name) > 1) or (
            shares_store and name in of_edges and name in tensors
        ):
            reason = "is used twice"
        elif name in _OURS or not name or (name == "subentry" and recipe.explode):
            reason = "is reserved"
        elif graph and (name in _PYG or name.startswith("_") or name in {"x", "pos"}.intersection(top)):
            reason = "has a meaning in PyG"
        elif graph and ("index" in name or "batch" in name):
            reason = 'contains "index" or "batch", so PyG would increment it when batching'
        else:
            continue
        raise ValueError(f'the tensor name "{name}" {reason}. Choose another.')
    if recipe.named and "entry" in recipe.nodes:
        raise ValueError('nodes: the name "entry" is reserved. Choose another.')
    if not recipe.named and len(recipe.relations) > 1:
        raise ValueError("edges: several relations need named collections, as in nodes={'hit': {...}}")


def _check_dense(recipe: Recipe) -> None:
    if not recipe.pads:
        return
    for name, pad in recipe.pads.items():
        sharing = [other for other in recipe.pads if recipe.pads[other] is pad]
        known = [tensor for other in sharing for tensor in recipe.nodes[other].outputs]
        if isinstance(pad.value, dict) and (unknown := pad.value.keys() - known):
            tensor = min(unknown)
            raise ValueError(f'pad.value: {name} has no tensor "{tensor}". {did_you_mean(tensor, known)}')
    ends = [(relation.source, relation.target) for relation in recipe.relations]
    for relation in recipe.relations:
        if relation.settings.k is None or relation.settings.undirected:
            raise ValueError(f"{relation.argument}: with pad, edges need k and cannot be undirected")
        if ends.count((relation.source, relation.target)) > 1:
            raise ValueError(f"{relation.argument}: with pad, two relations cannot join the same collections")


def _check_ends(recipe: Recipe) -> None:
    of_edges = {expression for relation in recipe.relations for expression in relation.edge_expressions()}
    for expression in recipe.expressions():
        if expression not in of_edges and expression.term.uses(*ENDS):
            raise ValueError(
                f"{expression}: source and target stand only in the cut, attr and extra of Edges."
            )


def _check_reindex(recipe: Recipe) -> None:
    tensors = {
        *expressions_of(recipe.event),
        *(f for own in recipe.nodes.values() for f in expressions_of(own.outputs)),
    }
    of_edges = {expression for relation in recipe.relations for expression in relation.edge_expressions()}
    scaled = {f for own in recipe.nodes.values() if own.standardize for f in own.outputs["x"].expressions}
    for expression in recipe.expressions():
        for term in expression.term.uses("reindex"):
            if expression not in tensors | of_edges:
                raise ValueError(
                    f"{expression}: reindex stands only in tensors, once the nodes have been chosen."
                )
            if expression in scaled:
                raise ValueError(
                    f"{expression}: standardize would turn the places into other numbers. Use extra."
                )
            if term.value not in recipe.nodes and (term.value is not None or len(recipe.nodes) != 1):
                raise ValueError(
                    f"{expression}: reindex needs one collection of nodes, or its name, as in reindex(i, "
                    '"jet"). ' + did_you_mean(term.value or "", recipe.nodes)
                )
            pad = recipe.pads.get(recipe.collection(term.value))
            if pad and pad.side == "left" and (term is not expression.term or expression not in tensors):
                raise ValueError(
                    f'{expression}: with side="left", places are known only once the batch is padded, so '
                    "reindex must be the outermost function of a node's or event's tensor. Move the rest "
                    "inside it."
                )
