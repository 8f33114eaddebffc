"""Turns the arguments that describe a batch into a recipe, and checks all that needs no files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from jaggraph._errors import DataError, did_you_mean
from jaggraph._expressions.parser import Parser
from jaggraph._expressions.terms import Expression, Kind
from jaggraph._settings.options import SPLITS
from jaggraph._settings.public import (
    GEOMETRY,
    LONGEST_AXIS,
    Edges,
    Nodes,
    Pad,
    Reweight,
    Scaling,
    Settings,
    Texts,
    checked,
    plain,
)
from jaggraph._settings.recipe import (
    CELL,
    DEFAULT_RELATION,
    SOLE,
    Missing,
    NodeRecipe,
    Output,
    Recipe,
    Relation,
    Weighting,
    all_float64,
    expressions_of,
)
from jaggraph._settings.source import listed

S = TypeVar("S", bound=Settings)
Respellings = dict[tuple[str, str], str]  # for an argument and its text, the text to parse in its place


class _Parser(Parser):
    """Also knows the `rules` of `missing`, by tensor, and notes the `texts` that it was given."""

    def __init__(self, define: Mapping[str, str], missing: Any, respellings: Respellings) -> None:
        self._respellings, self.texts = respellings, list[tuple[str, str]]()
        super().__init__(define)
        if isinstance(missing, Mapping):
            given: dict[str, Any] = checked(dict[str, Missing | None], missing, "missing")
        else:
            given = {"all": checked(Missing | None, missing, "missing")}
        self.rules: dict[str, Missing] = {"all": "raise"}
        self.rules |= {name: rule for name, rule in given.items() if rule is not None}
        self._tensors = ["all"]
        self.expecting_nulls: set[Expression] = set()

    def spelling(self, argument: str, text: str) -> str:
        self.texts.append((argument, text))
        return self._respellings.get((argument, text), text)

    def parse(self, argument: str, text: str, depth: int = 0) -> Expression:
        return super().parse(argument, self.spelling(argument, text), depth)

    def condition(self, argument: str, text: str) -> Expression:
        return super().condition(argument, self.spelling(argument, text))

    def rule(self, owner: str | None, tensor: str) -> Missing:
        """The rule for a tensor of a named collection or relation, or of none."""
        self._tensors += (names := [_dotted(owner, tensor) if owner else tensor, tensor, "all"])
        return next(self.rules[name] for name in names if name in self.rules)

    def output(
        self, owner: str | None, tensor: str, expressions: Sequence[Expression], matrix: bool
    ) -> Output:
        rule = self.rule(owner, tensor)
        if rule != "raise" and self.rules.keys() & {tensor, f"{owner}.{tensor}"}:
            self.expecting_nulls.update(expressions)
        return Output(tuple(expressions), matrix, all_float64(expressions), rule)

    def refuse_unused_rules(self) -> None:
        for name in sorted(self.rules.keys() - self._tensors):
            raise ValueError(
                f'missing: there is no tensor "{name}". {did_you_mean(name, dict.fromkeys(self._tensors))}'
            )


def make_recipe(
    *,
    nodes: Any = None,
    event: Any = None,
    define: Any = None,
    explode: Any = None,
    cut: Any = None,
    edges: Any = None,
    pad: Any = None,
    missing: Any = None,
    reweight: Any = None,
    standardize: Any = None,
    respellings: Respellings | None = None,
) -> Recipe:
    """Checks everything that can be checked without the files.

    `respellings` is given for a model that was trained before release 0.4: see `_respelling.py`. Those
    releases also took no `pbc` from the files, and judged rounding in another way.
    """
    definitions: dict[str, Any] = checked(dict[str, str | int | float | None], define or {}, "define")
    texts = {name: str(text) for name, text in definitions.items() if text is not None}
    parser = _Parser(texts, missing, respellings or {})
    collections = _by_name(Nodes, nodes, "nodes")
    named = None not in collections and bool(collections)
    names = [name or SOLE for name in collections]
    pads = _pads(_by_name(Pad, pad, "pad"), names)
    node_recipes = {
        name or SOLE: _node_recipe(parser, name, settings, pads.get(name or SOLE))
        for name, settings in collections.items()
    }
    cuts = _cuts(parser, cut)
    relations = tuple(_relations(parser, _by_name(Edges, edges, "edges"), node_recipes))
    patterns: str | list[str] = checked(str | list[str], explode or [], "explode")
    event_outputs = _event(parser, event, standardize)
    periodic = _periodic_relation(relations, event_outputs)
    stored_pbc = None
    if periodic:
        event_outputs |= _cell_outputs(parser, periodic, node_recipes)
        if periodic.settings.pbc is None and respellings is None:
            stored_pbc = _pbc_output(parser, periodic, "pbc", may_be_absent=True)
    recipe = Recipe(
        nodes=node_recipes,
        named=named,
        event=event_outputs,
        explode=(patterns,) if isinstance(patterns, str) else tuple(patterns),
        cut=cuts.pop("all", None),
        split_cuts=cuts,
        relations=relations,
        pads=pads,
        missing=parser.rules["all"],
        weighting=None if reweight is None else _weighting(parser, checked(Reweight, reweight, "reweight")),
        defined=parser.defined,
        constants=frozenset(parser.constants),
        expecting_nulls=frozenset(parser.expecting_nulls),
        stored_pbc=stored_pbc,
        texts=tuple(parser.texts),
        checks_rounding=respellings is None,
    )
    parser.refuse_unused_rules()
    check_recipe(recipe)
    return recipe


def _cuts(parser: Parser, given: Any) -> dict[str, Expression]:
    """The cut of "all" splits, and for each split that has its own, the two together."""
    if not isinstance(given, Mapping):
        return {} if given is None else {"all": parser.condition("cut", checked(str, given, "cut"))}
    texts: dict[str, str | None] = checked(dict[str, str | None], given, "cut")
    if unknown := texts.keys() - {"all", *SPLITS}:
        raise ValueError(
            f'cut: there is no split "{min(unknown)}". {did_you_mean(min(unknown), ["all", *SPLITS])}'
        )
    cuts = {name: parser.condition(f"cut.{name}", text) for name, text in texts.items() if text is not None}
    if common := cuts.get("all"):
        return {name: own if own is common else parser.both(common, own) for name, own in cuts.items()}
    return cuts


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
            if not fields or (kind is Edges and not _is_extra(used)):
                return {name: checked(kind, value, f"{argument}.{name}") for name, value in used.items()}
            if kind is Nodes and fields != {"extra"}:
                raise ValueError(f'nodes: a collection cannot be named "{min(fields)}", a field of Nodes')
    return {None: checked(kind, values, argument)}


def _is_extra(given: Mapping[str, Any]) -> bool:
    """Whether this is the field `extra` alone. It holds expressions, where a relation's `k` is a number."""
    return given.keys() == {"extra"} and all(
        isinstance(value, str | list | None) and name != "index" for name, value in given["extra"].items()
    )


def _outputs(
    parser: _Parser, argument: str, given: Mapping[str, Any], owner: str | None
) -> dict[str, Output]:
    outputs = {}
    for name, texts in given.items():
        where = f"{argument}.{name}"
        if isinstance(texts, str):
            outputs[name] = parser.output(owner, name, [parser.parse(where, texts)], matrix=False)
        elif texts is not None:
            expressions = tuple(parser.parse(f"{where}[{i}]", text) for i, text in enumerate(texts))
            outputs[name] = parser.output(owner, name, expressions, matrix=True)
    return outputs


def _event(parser: _Parser, event: Any, standardize: Any) -> dict[str, Output]:
    outputs = _outputs(parser, "event", checked(dict[str, Texts | None], event or {}, "event"), None)
    if not isinstance(standardize, Mapping):
        names: Any = checked(str | list[str], [] if standardize is None else standardize, "standardize")
        standardize = dict.fromkeys(listed(names), True)
    chosen: dict[str, Any] = checked(dict[str, bool | Scaling | None], standardize, "standardize")
    for name, how in ((name, how) for name, how in chosen.items() if how):
        if name not in outputs:
            raise ValueError(
                f'standardize: there is no event tensor "{name}". {did_you_mean(name, outputs)} For the '
                "nodes' x, set standardize in nodes."
            )
        outputs[name] = replace(outputs[name], standardize=how)
    return outputs


def _periodic_relation(relations: Sequence[Relation], event: Mapping[str, Output]) -> Relation | None:
    """The first relation that has a cell. Any others must have the same."""
    periodic = [relation for relation in relations if relation.settings.cell is not None]
    if not periodic:
        return None
    first = periodic[0]
    for other in periodic:
        if (other.settings.cell, other.settings.pbc) != (first.settings.cell, first.settings.pbc):
            raise ValueError(
                f"{other.argument}: an event has one cell, so give the cell and pbc of {first.argument}"
            )
    if taken := event.keys() & CELL:
        name = min(taken)
        raise ValueError(f'event.{name}: {first.argument}.cell adds the tensor "{name}" itself. Leave it out')
    return first


def _cell_outputs(parser: _Parser, relation: Relation, nodes: Mapping[str, NodeRecipe]) -> dict[str, Output]:
    """The event tensors `cell` and `pbc`. The cell has the type of the positions."""
    text = parser.spelling(f"{relation.argument}.cell", str(relation.settings.cell))
    pbc = relation.settings.pbc
    is_wide = nodes[relation.target].outputs["pos"].float64
    shaped = f"float{64 if is_wide else 32}(reshape(({text}), [3, 3]))"
    cell = _standing_for(parser, f"{relation.argument}.cell", text, shaped)
    if isinstance(pbc, list):
        pbc = f"concat{tuple(pbc)}"
    return {
        "cell": Output((cell,), False, is_wide, parser.rule(None, "cell")),
        "pbc": _pbc_output(parser, relation, "True" if pbc is None else str(pbc)),
    }


def _pbc_output(parser: _Parser, relation: Relation, text: str, may_be_absent: bool = False) -> Output:
    text = parser.spelling(f"{relation.argument}.pbc", text)
    shaped = f"reshape(concat(True, True, True) and ({text}) != 0, [3])"
    if may_be_absent:
        shaped = f"fill({shaped}, True)"
    pbc = _standing_for(parser, f"{relation.argument}.pbc", text, shaped)
    return Output((pbc,), False, missing=parser.rule(None, "pbc"))


def _standing_for(parser: Parser, argument: str, written: str, computed: str) -> Expression:
    """An expression that errors show as the user wrote it."""
    return replace(parser.parse(argument, written), term=parser.parse(argument, computed).term)


def _node_recipe(parser: _Parser, collection: str | None, nodes: Nodes, pad: Pad | None) -> NodeRecipe:
    argument = _dotted("nodes", collection)
    outputs = _outputs(parser, argument, {"x": nodes.x, "pos": nodes.pos}, collection)
    extra = _outputs(parser, f"{argument}.extra", nodes.extra, collection)
    if nodes.standardize:
        outputs["x"] = replace(outputs["x"], standardize=nodes.standardize)
    if taken := extra.keys() & {"x", "pos"}:
        raise ValueError(f'{argument}.extra: the tensor name "{min(taken)}" is taken. Choose another.')
    cut, sort_by = (
        None if text is None else parser.parse(f"{argument}.{name}", text)
        for name, text in (("cut", nodes.cut), ("sort_by", nodes.sort_by))
    )
    limit = min(filter(None, (nodes.limit, pad.length if pad else None)), default=None)
    return NodeRecipe(outputs | extra, cut, sort_by, limit, nodes.keep)


def _collection(name: str, known: Mapping[str, Any] | list[str], argument: str) -> str:
    if name not in known:
        raise ValueError(f'{argument}: there is no collection "{name}" in nodes. {did_you_mean(name, known)}')
    return name


def _pads(given: dict[str | None, Pad], names: list[str]) -> dict[str, Pad]:
    for name in filter(None, given):
        _collection(name, names, "pad")
    return {name: given.get(name) or given.get(None) or Pad() for name in names} if given else {}


def _relations(
    parser: _Parser, given: dict[str | None, Edges], nodes: dict[str, NodeRecipe]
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
            if (set(edges.attr) & {*GEOMETRY} or not edges.index) and any(
                "pos" not in nodes[end].outputs for end in ends
            ):
                raise ValueError(f"{argument} needs pos in its nodes, the coordinates to measure distance in")
            if ends[0] != ends[1] and (edges.undirected or edges.loop):
                raise ValueError(f"{argument}: loop and undirected apply within one collection only")
            index = (parser.parse(f"{argument}.index[{i}]", text) for i, text in enumerate(edges.index or ()))
            attr = (
                text if text in GEOMETRY else parser.parse(f"{argument}.attr[{i}]", text)
                for i, text in enumerate(edges.attr)
            )
            cut = None if edges.cut is None else parser.parse(f"{argument}.cut", edges.cut)
            extra = _outputs(parser, f"{argument}.extra", edges.extra, name)
            rule = parser.rule(name, "edge_attr") if edges.attr else "raise"
            yield Relation(
                argument,
                ends[0],
                name or DEFAULT_RELATION,
                ends[1],
                edges,
                tuple(index),
                cut,
                tuple(attr),
                extra,
                rule,
            )


def _weighting(parser: Parser, settings: Reweight) -> Weighting:
    base = None if settings.base is None else parser.parse("reweight.base", settings.base)
    by = parser.parse("reweight.by", settings.by)
    flattened = tuple(parser.parse("reweight.flatten", text) for text in settings.flatten)
    return Weighting((by, *flattened), base, settings)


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
        elif (
            name in _OURS
            or (name == "edge_shift" and recipe.has_cell)
            or not name
            or (name == "subentry" and recipe.explode)
        ):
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
        if (length := max(pad.length or 0, pad.multiple)) > LONGEST_AXIS:
            raise DataError(
                f"pad: there is not enough memory to pad every event to {length:,} nodes. For length and "
                f"multiple, the limit is {LONGEST_AXIS:,}. To pad to each batch's longest event, unset them."
            )
        sharing = [other for other in recipe.pads if recipe.pads[other] is pad]
        known = [tensor for other in sharing for tensor in recipe.nodes[other].outputs]
        if isinstance(pad.value, dict) and (unknown := pad.value.keys() - known):
            tensor = min(unknown)
            raise ValueError(f'pad.value: {name} has no tensor "{tensor}". {did_you_mean(tensor, known)}')
    ends = [(relation.source, relation.target) for relation in recipe.relations]
    for relation in recipe.relations:
        if relation.settings.k is None or relation.settings.undirected:
            raise ValueError(f"{relation.argument}: with pad, edges need k and cannot be undirected")
        if relation.settings.k > LONGEST_AXIS:
            raise ValueError(
                f"{relation.argument}.k: with pad, every node has room for k neighbours, and the limit is "
                f"{LONGEST_AXIS:,}. Use a smaller k."
            )
        if ends.count((relation.source, relation.target)) > 1:
            raise ValueError(f"{relation.argument}: with pad, two relations cannot join the same collections")


def _check_ends(recipe: Recipe) -> None:
    of_edges = {expression for relation in recipe.relations for expression in relation.edge_expressions()}
    for expression in recipe.expressions():
        if expression not in of_edges and expression.term.uses(Kind.EDGE_END):
            raise ValueError(
                f"{expression}: source and target stand only in the cut, attr and extra of Edges."
            )


def _check_reindex(recipe: Recipe) -> None:
    tensors = {
        *expressions_of(recipe.event),
        *(f for own in recipe.nodes.values() for f in expressions_of(own.outputs)),
    }
    of_edges = {expression for relation in recipe.relations for expression in relation.edge_expressions()}
    scaled = {each for output in recipe.standardized.values() for each in output.expressions}
    for expression in recipe.expressions():
        for term in expression.term.uses(Kind.REINDEX):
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
