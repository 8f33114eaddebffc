"""Turns the arguments that describe a batch into a recipe. It touches no file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from jaggraph._errors import did_you_mean
from jaggraph._expressions.parser import Parser
from jaggraph._expressions.terms import Expression
from jaggraph._settings.checks import check_recipe
from jaggraph._settings.options import check_splits
from jaggraph._settings.public import (
    GEOMETRY,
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
)
from jaggraph._settings.short_forms import long_nodes, long_pad
from jaggraph._settings.source import listed

S = TypeVar("S", bound=Settings)
Respellings = dict[tuple[str, str], str]  # for an argument and its text, the text to parse in its place


class _RespellingParser(Parser):
    """Also knows the `rules` of `missing`, by tensor, and notes the `texts` that it was given."""

    def __init__(
        self, define: Mapping[str, str], explode: list[str], missing: Any, respellings: Respellings
    ) -> None:
        self._respellings = respellings
        self.texts: list[tuple[str, str]] = []
        super().__init__(define, explode)
        if isinstance(missing, Mapping):
            given: dict[str, Any] = checked(dict[str, Missing | None], missing, "missing")
        else:
            given = {"all": checked(Missing | None, missing, "missing")}
        self.rules: dict[str, Missing] = {"all": "raise"}
        self.rules |= {name: rule for name, rule in given.items() if rule is not None}
        self._tensors = ["all"]  # the names that a rule may have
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
        names = [f"{owner}.{tensor}" if owner else tensor, tensor, "all"]  # from the most particular
        self._tensors += names
        return next(self.rules[name] for name in names if name in self.rules)

    def output(
        self, owner: str | None, tensor: str, expressions: Sequence[Expression], matrix: bool
    ) -> Output:
        rule = self.rule(owner, tensor)
        if rule != "raise" and self.rules.keys() & {tensor, f"{owner}.{tensor}"}:
            self.expecting_nulls.update(expressions)
        return Output(tuple(expressions), matrix, all_float64(expressions), rule)

    def refuse_unused_rules(self) -> None:
        if unused := self.rules.keys() - self._tensors:
            name = min(unused)
            raise ValueError(
                f'missing: there is no tensor "{name}". Its keys are the names of tensors, and not of '
                f"columns. {did_you_mean(name, dict.fromkeys(self._tensors))}"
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
    patterns: list[str] = checked(
        list[str], [explode] if isinstance(explode, str) else explode or [], "explode"
    )
    parser = _RespellingParser(texts, patterns, missing, respellings or {})
    collections = _by_name(Nodes, long_nodes(nodes), "nodes")
    named = None not in collections and bool(collections)
    names = [name or SOLE for name in collections]
    pads = _pads(_by_name(Pad, long_pad(pad), "pad"), names)
    node_recipes = {
        name or SOLE: _node_recipe(parser, name, settings, pads.get(name or SOLE))
        for name, settings in collections.items()
    }
    cuts = _cuts(parser, cut)
    refuse_triples(edges)
    relations = tuple(_relations(parser, _by_name(Edges, edges, "edges"), node_recipes))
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
        explode=tuple(patterns),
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
        exploded=parser.exploded,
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
    check_splits("cut", texts)
    cuts = {name: parser.condition(f"cut.{name}", text) for name, text in texts.items() if text is not None}
    if common := cuts.get("all"):
        return {name: cut if cut is common else parser.both(common, cut) for name, cut in cuts.items()}
    return cuts


def refuse_triples(edges: Any) -> None:
    """Raises for a key that is one of PyG's edge types. A config or a checkpoint could not hold it."""
    if not isinstance(edges, Mapping):
        return
    for key in edges:
        if isinstance(key, tuple) and len(key) == 3:
            source, name, target = key
            raise ValueError(
                f'edges: a key is the name of a relation. For {key}, write {{"{name}": {{"source": '
                f'"{source}", "target": "{target}", ...}}}}. Each relation needs a name of its own.'
            )


def _dotted(argument: str, name: str | None) -> str:
    return argument if name is None else f"{argument}.{name}"


def _by_name(kind: type[S], given: Any, argument: str) -> dict[str | None, S]:
    """`{name: settings}`, or `{None: settings}` where one unnamed was given."""
    values = plain(given)
    if values is None:
        return {}
    if isinstance(values, Mapping):
        items = {name: value for name, value in values.items() if value is not None}
        if _are_named(kind, items):
            return {name: checked(kind, value, f"{argument}.{name}") for name, value in items.items()}
    return {None: checked(kind, values, argument)}


def _are_named(kind: type[Settings], items: Mapping[str, Any]) -> bool:
    """Whether a dict has several settings by name, and is not itself the fields of one."""
    if not items or not all(isinstance(value, Mapping) for value in items.values()):
        return False
    fields = items.keys() & kind.model_fields.keys()
    if not fields:
        return True
    if kind is Nodes and fields != {"extra"}:
        raise ValueError(f'nodes: a collection cannot be named "{min(fields)}", a field of Nodes')
    return kind is Edges and not _is_extra(items)


def _is_extra(given: Mapping[str, Any]) -> bool:
    """Whether this is the field `extra` alone. It holds expressions, where a relation's `k` is a number."""
    return given.keys() == {"extra"} and all(
        isinstance(value, str | list | None) and name != "index" for name, value in given["extra"].items()
    )


def _outputs(
    parser: _RespellingParser, argument: str, given: Mapping[str, Any], owner: str | None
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


def _event(parser: _RespellingParser, event: Any, standardize: Any) -> dict[str, Output]:
    outputs = _outputs(parser, "event", checked(dict[str, Texts | None], event or {}, "event"), None)
    if not isinstance(standardize, Mapping):
        names: Any = checked(str | list[str], [] if standardize is None else standardize, "standardize")
        standardize = dict.fromkeys(listed(names), True)
    chosen: dict[str, Any] = checked(dict[str, bool | Scaling | None], standardize, "standardize")
    for name, how in chosen.items():
        if not how:
            continue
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


def _cell_outputs(
    parser: _RespellingParser, relation: Relation, nodes: Mapping[str, NodeRecipe]
) -> dict[str, Output]:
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


def _pbc_output(
    parser: _RespellingParser, relation: Relation, text: str, may_be_absent: bool = False
) -> Output:
    text = parser.spelling(f"{relation.argument}.pbc", text)
    # The `concat` repeats a single boolean for the three axes.
    shaped = f"reshape(concat(True, True, True) and ({text}) != 0, [3])"
    if may_be_absent:
        shaped = f"fill({shaped}, True)"
    pbc = _standing_for(parser, f"{relation.argument}.pbc", text, shaped)
    return Output((pbc,), False, missing=parser.rule(None, "pbc"))


def _standing_for(parser: Parser, argument: str, written: str, computed: str) -> Expression:
    """An expression that errors show as the user wrote it."""
    return replace(parser.parse(argument, written), term=parser.parse(argument, computed).term)


def _node_recipe(
    parser: _RespellingParser, collection: str | None, nodes: Nodes, pad: Pad | None
) -> NodeRecipe:
    argument = _dotted("nodes", collection)
    outputs = _outputs(parser, argument, {"x": nodes.x, "pos": nodes.pos}, collection)
    extra = _outputs(parser, f"{argument}.extra", nodes.extra, collection)
    if nodes.standardize:
        outputs["x"] = replace(outputs["x"], standardize=nodes.standardize)
    if taken := extra.keys() & {"x", "pos"}:
        raise ValueError(f'{argument}.extra: the tensor name "{min(taken)}" is taken. Choose another.')
    cut = None if nodes.cut is None else parser.parse(f"{argument}.cut", nodes.cut)
    sort_by = None if nodes.sort_by is None else parser.parse(f"{argument}.sort_by", nodes.sort_by)
    limits = [nodes.limit, pad.length if pad else None]
    limit = min(filter(None, limits), default=None)
    return NodeRecipe(outputs | extra, cut, sort_by, limit, nodes.keep)


def _collection(name: str, known: Mapping[str, Any] | list[str], argument: str) -> str:
    if name not in known:
        raise ValueError(f'{argument}: there is no collection "{name}" in nodes. {did_you_mean(name, known)}')
    return name


def _pads(given: dict[str | None, Pad], names: list[str]) -> dict[str, Pad]:
    """If any collection is padded, all are."""
    if not given:
        return {}
    for name in filter(None, given):
        _collection(name, names, "pad")
    return {name: given.get(name) or given.get(None) or Pad() for name in names}


def _relations(
    parser: _RespellingParser, given: dict[str | None, Edges], nodes: dict[str, NodeRecipe]
) -> Iterator[Relation]:
    for name, edges in given.items():
        argument = _dotted("edges", name)
        for target in _targets(argument, name, edges, nodes):
            source = _collection(edges.source or target, nodes, argument)
            _collection(target, nodes, argument)
            has_pos = "pos" in nodes[source].outputs and "pos" in nodes[target].outputs
            if source != target and (edges.undirected or edges.loop):
                raise ValueError(f"{argument}: loop and undirected apply within one collection only")
            with parser.measuring_edges():
                relation = _relation(parser, name, edges, source, target)
            if relation.reads_distance:
                with_column = _relation(parser, name, edges, source, target)
                # Without positions, only a column can be meant.
                relation = replace(relation, with_stored_distance=with_column) if has_pos else with_column
            if relation.reads_distance and not has_pos:
                raise ValueError(f"{argument}: distance() needs pos in its nodes")
            if relation.needs_pos and not has_pos:
                raise ValueError(
                    f"{argument} needs pos in its nodes, the coordinates to measure distance in. Add them "
                    'beside the features, as in nodes={"x": [...], "pos": [...]}.'
                )
            yield relation


def _targets(argument: str, name: str | None, edges: Edges, nodes: dict[str, NodeRecipe]) -> list[str]:
    """The collections of the centres. One unnamed `Edges` applies within each collection that has `pos`."""
    if not nodes:
        raise ValueError(f"{argument} needs nodes")
    if edges.target:
        return [edges.target]
    if name in nodes:
        return [name]
    if len(nodes) == 1:
        return list(nodes)
    if name is None and not edges.source and not edges.index:
        return [collection for collection in nodes if "pos" in nodes[collection].outputs] or list(nodes)
    raise ValueError(f"{argument}: set target to one of {', '.join(nodes)}")


def _relation(
    parser: _RespellingParser, name: str | None, edges: Edges, source: str, target: str
) -> Relation:
    argument = _dotted("edges", name)
    cut = None if edges.cut is None else parser.parse(f"{argument}.cut", edges.cut)
    extra = _outputs(parser, f"{argument}.extra", edges.extra, name)
    rule = parser.rule(name, "edge_attr") if edges.attr else "raise"
    with parser.measuring_edges(False):
        both_ends, index = _index(parser, f"{argument}.index", edges.index)
    attr: list[Expression | str] = []
    for number, text in enumerate(edges._attr_texts()):
        place = f"{argument}.attr" if isinstance(edges.attr, str) else f"{argument}.attr[{number}]"
        attr.append(text if text in GEOMETRY else parser.parse(place, text))
    name = name or DEFAULT_RELATION
    return Relation(argument, source, name, target, edges, index, cut, tuple(attr), extra, rule, both_ends)


def _index(
    parser: Parser, argument: str, given: str | list[str] | None
) -> tuple[Expression | None, tuple[Expression, ...]]:
    """A relation's `both_ends` and `index`."""
    if not isinstance(given, str):
        return None, tuple(parser.parse(f"{argument}[{i}]", text) for i, text in enumerate(given or ()))
    rows = (_standing_for(parser, argument, given, f"flatten(({given})[{row}])") for row in range(2))
    return parser.parse(argument, given), tuple(rows)


def _weighting(parser: Parser, settings: Reweight) -> Weighting:
    base = None if settings.base is None else parser.parse("reweight.base", settings.base)
    by = parser.parse("reweight.by", settings.by)
    flattened = tuple(parser.parse("reweight.flatten", text) for text in settings.flatten)
    return Weighting((by, *flattened), base, settings)
