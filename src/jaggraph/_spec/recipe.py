"""Turns the arguments that describe a batch into one checked recipe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from jaggraph._errors import did_you_mean
from jaggraph._spec.expression import Formula, Parser
from jaggraph._spec.settings import Edges, Expressions, Nodes, Pad, Reweight, Settings, plain

T = TypeVar("T")
S = TypeVar("S", bound=Settings)

SOLE = "nodes"  # the name of the collection when there is just one, unnamed
_OURS = {"entry", "ptr", "batch", "mask", "lengths", "neighbors", "edge_index", "edge_attr", "size"}
# Members of PyG's `Batch` and its stores, which would hide a tensor of the same name.
_PYG = set(
    """apply apply_ clone coalesce concat contiguous cpu cuda debug detach detach_ edge_attrs edge_items
    edge_stores edge_types face from_dict get get_example is_cuda items keys metadata node_attrs node_items
    node_stores node_types num_edge_features num_edge_types num_edges num_faces num_features num_graphs
    num_node_features num_node_types num_nodes pin_memory pop snapshot sort stores subgraph to to_data_list
    to_dict up_to update validate values view""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Output:
    """One tensor: a matrix with a column per formula, or a single formula as it is."""

    formulas: tuple[Formula, ...]
    matrix: bool


@dataclass(frozen=True)
class NodeRecipe:
    outputs: dict[str, Output]
    cut: Formula | None
    sort_by: Formula | None
    limit: int | None
    keep: str
    standardize: bool

    def formulas(self) -> Iterator[Formula]:
        for output in self.outputs.values():
            yield from output.formulas
        yield from filter(None, (self.cut, self.sort_by))


@dataclass(frozen=True)
class Relation:
    """One kind of edge. `index` has the two formulas of edges stored in the file, or nothing."""

    argument: str
    source: str
    name: str
    target: str
    settings: Edges
    index: tuple[Formula, ...]

    @property
    def key(self) -> tuple[str, str, str]:
        return self.source, self.name, self.target


@dataclass(frozen=True)
class Weighting:
    formulas: tuple[Formula, ...]  # the class, then the flattened expressions
    settings: Reweight


@dataclass(frozen=True)
class Recipe:
    """What a batch holds. `named` is true for several collections, and `pads` is empty for graphs."""

    nodes: dict[str, NodeRecipe]
    named: bool
    event: dict[str, Output]
    defined: dict[str, Formula]
    constants: frozenset[str]
    cut: Formula | None
    relations: tuple[Relation, ...]
    pads: dict[str, Pad]
    missing: Literal["raise", "keep"] | float
    weighting: Weighting | None

    def formulas(self) -> Iterator[Formula]:
        for nodes in self.nodes.values():
            yield from nodes.formulas()
        for output in self.event.values():
            yield from output.formulas
        for relation in self.relations:
            yield from relation.index
        yield from self.weighting.formulas if self.weighting else ()
        yield from filter(None, [self.cut])


def checked(kind: type[T] | Any, value: Any, argument: str) -> T:
    """`value` validated as `kind`, or a `ValueError` that names the argument."""
    try:
        result: T = TypeAdapter(kind).validate_python(plain(value))
    except ValidationError as error:
        reasons = [
            ".".join([argument, *(str(part) for part in item["loc"] if "[" not in str(part))])
            + f": {item['msg'].removeprefix('Value error, ')}"
            for item in error.errors()
        ]
        raise ValueError("; ".join(reasons)) from None
    return result


def make_recipe(
    *,
    nodes: Any = None,
    event: Any = None,
    define: Any = None,
    cut: Any = None,
    edges: Any = None,
    pad: Any = None,
    missing: Any = None,
    reweight: Any = None,
) -> Recipe:
    """Checks everything that can be checked without the files."""
    definitions: dict[str, Any] = checked(dict[str, str | int | float | None], define or {}, "define")
    parser = Parser({name: str(text) for name, text in definitions.items() if text is not None})
    collections = _by_name(Nodes, nodes, "nodes")
    named = None not in collections and bool(collections)
    names = [name or SOLE for name in collections]
    pads = _pads(_by_name(Pad, pad, "pad"), names)
    node_recipes = {
        name or SOLE: _node_recipe(parser, _dotted("nodes", name), settings, pads.get(name or SOLE))
        for name, settings in collections.items()
    }
    recipe = Recipe(
        nodes=node_recipes,
        named=named,
        event=_outputs(parser, "event", checked(dict[str, Expressions | None], event or {}, "event")),
        cut=None if cut is None else parser.parse("cut", checked(str, cut, "cut")),
        relations=tuple(_relations(parser, _by_name(Edges, edges, "edges"), node_recipes)),
        pads=pads,
        missing=checked(Literal["raise", "keep"] | float, "raise" if missing is None else missing, "missing"),
        weighting=None if reweight is None else _weighting(parser, checked(Reweight, reweight, "reweight")),
        defined=parser.defined,
        constants=frozenset(parser.constants),
    )
    _check_names(recipe)
    _check_dense(recipe)
    return recipe


def _dotted(argument: str, name: str | None) -> str:
    return argument if name is None else f"{argument}.{name}"


def _by_name(kind: type[S], given: Any, argument: str) -> dict[str | None, S]:
    """`{name: settings}`, or `{None: settings}` where one unnamed was given."""
    values = plain(given)
    if values is None:
        return {}
    if isinstance(values, Mapping):
        used = {name: value for name, value in values.items() if value is not None}
        if used and all(isinstance(value, Mapping) for value in used.values()):
            fields = used.keys() & kind.model_fields.keys()
            if not fields or kind is Edges:
                return {name: checked(kind, value, f"{argument}.{name}") for name, value in used.items()}
            if kind is Nodes and fields != {"extra"}:
                raise ValueError(f'nodes: a collection cannot be named "{min(fields)}", a field of Nodes')
    return {None: checked(kind, values, argument)}


def _outputs(parser: Parser, argument: str, given: Mapping[str, Any]) -> dict[str, Output]:
    outputs = {}
    for name, texts in given.items():
        where = f"{argument}.{name}"
        if isinstance(texts, str):
            outputs[name] = Output((parser.parse(where, texts),), matrix=False)
        elif texts is not None:
            formulas = tuple(parser.parse(f"{where}[{i}]", text) for i, text in enumerate(texts))
            outputs[name] = Output(formulas, matrix=True)
    return outputs


def _node_recipe(parser: Parser, argument: str, nodes: Nodes, pad: Pad | None) -> NodeRecipe:
    outputs = _outputs(parser, argument, {"x": nodes.x, "pos": nodes.pos})
    extra = _outputs(parser, f"{argument}.extra", nodes.extra)
    for name in extra.keys() & {"x", "pos"}:
        raise ValueError(f'{argument}.extra: the tensor name "{name}" is taken. Choose another.')
    cut, sort_by = (
        None if text is None else parser.parse(f"{argument}.{name}", text)
        for name, text in (("cut", nodes.cut), ("sort_by", nodes.sort_by))
    )
    limit = min(filter(None, (nodes.limit, pad.length if pad else None)), default=None)
    return NodeRecipe(outputs | extra, cut, sort_by, limit, nodes.keep, nodes.standardize)


def _collection(name: str, known: Mapping[str, Any] | list[str], argument: str) -> str:
    if name not in known:
        raise ValueError(f'{argument}: there is no collection "{name}" in nodes. {did_you_mean(name, known)}')
    return name


def _pads(given: dict[str | None, Pad], names: list[str]) -> dict[str, Pad]:
    for name in filter(None, given):
        _collection(name, names, "pad")
    return {name: given.get(name) or given.get(None) or Pad() for name in names} if given else {}


def _relations(
    parser: Parser, given: dict[str | None, Edges], nodes: dict[str, NodeRecipe]
) -> Iterator[Relation]:
    for name, edges in given.items():
        argument = _dotted("edges", name)
        if not nodes:
            raise ValueError(f"{argument} needs nodes")
        if edges.target or name in nodes or len(nodes) == 1:
            targets = [edges.target or (name if name in nodes else next(iter(nodes)))]
        elif name is None and not edges.source and not edges.index:
            targets = [key for key, recipe in nodes.items() if "pos" in recipe.outputs] or list(nodes)
        else:
            raise ValueError(f"{argument}: set target to one of {', '.join(nodes)}")
        for target in targets:
            ends = [_collection(end, nodes, argument) for end in (edges.source or target, target)]
            if (edges.attr or not edges.index) and any("pos" not in nodes[end].outputs for end in ends):
                raise ValueError(f"{argument} needs pos in its nodes, the coordinates to measure distance in")
            if ends[0] != ends[1] and (edges.undirected or edges.loop):
                raise ValueError(f"{argument}: loop and undirected apply within one collection only")
            index = (parser.parse(f"{argument}.index[{i}]", text) for i, text in enumerate(edges.index or ()))
            yield Relation(argument, ends[0], name or "to", ends[1], edges, tuple(index))


def _weighting(parser: Parser, settings: Reweight) -> Weighting:
    flattened = (parser.parse("reweight.flatten", text) for text in settings.flatten)
    return Weighting((parser.parse("reweight.by", settings.by), *flattened), settings)


def _check_names(recipe: Recipe) -> None:
    top = [*recipe.event, *(["weight"] if recipe.weighting else [])]
    tensors = [name for nodes in recipe.nodes.values() for name in nodes.outputs]
    beside = list(recipe.nodes) if recipe.named else tensors
    graph = bool(recipe.nodes) and not recipe.pads
    for name in top + tensors:
        if name in top and (top + beside).count(name) > 1:
            reason = "is used twice"
        elif name in _OURS or not name:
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
        for tensor in pad.value.keys() - known if isinstance(pad.value, dict) else ():
            raise ValueError(f'pad.value: {name} has no tensor "{tensor}". {did_you_mean(tensor, known)}')
    ends = [(relation.source, relation.target) for relation in recipe.relations]
    for relation in recipe.relations:
        if relation.settings.k is None or relation.settings.undirected:
            raise ValueError(f"{relation.argument}: with pad, edges need k and cannot be undirected")
        if ends.count((relation.source, relation.target)) > 1:
            raise ValueError(f"{relation.argument}: with pad, two relations cannot join the same collections")
