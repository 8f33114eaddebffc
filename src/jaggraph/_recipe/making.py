"""Turns the arguments that describe a batch into a recipe."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from jaggraph._errors import did_you_mean
from jaggraph._expressions.parser import Parser
from jaggraph._expressions.terms import Expression
from jaggraph._recipe.checks import check_recipe
from jaggraph._recipe.options import SPLITS
from jaggraph._recipe.recipe import SOLE, NodeRecipe, Output, Recipe, Relation, Weighting
from jaggraph._recipe.settings import (
    GEOMETRY,
    Edges,
    Nodes,
    Pad,
    Reweight,
    Settings,
    Texts,
    checked,
    plain,
)

S = TypeVar("S", bound=Settings)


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
    cuts = _cuts(parser, cut)
    patterns: str | list[str] = checked(str | list[str], explode or [], "explode")
    recipe = Recipe(
        nodes=node_recipes,
        named=named,
        event=_outputs(parser, "event", checked(dict[str, Texts | None], event or {}, "event")),
        explode=(patterns,) if isinstance(patterns, str) else tuple(patterns),
        cut=cuts.pop("all", None),
        split_cuts=cuts,
        relations=tuple(_relations(parser, _by_name(Edges, edges, "edges"), node_recipes)),
        pads=pads,
        missing=checked(Literal["raise", "keep"] | float, "raise" if missing is None else missing, "missing"),
        weighting=None if reweight is None else _weighting(parser, checked(Reweight, reweight, "reweight")),
        defined=parser.defined,
        constants=frozenset(parser.constants),
    )
    check_recipe(recipe)
    return recipe


def _cuts(parser: Parser, given: Any) -> dict[str, Expression]:
    """The cut of "all" splits, and for each split that has its own, the two together."""
    if not isinstance(given, Mapping):
        return {} if given is None else {"all": parser.parse("cut", checked(str, given, "cut"))}
    texts: dict[str, str | None] = checked(dict[str, str | None], given, "cut")
    if unknown := texts.keys() - {"all", *SPLITS}:
        raise ValueError(
            f'cut: there is no split "{min(unknown)}". {did_you_mean(min(unknown), ["all", *SPLITS])}'
        )
    cuts = {name: parser.parse(f"cut.{name}", text) for name, text in texts.items() if text is not None}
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


def _outputs(parser: Parser, argument: str, given: Mapping[str, Any]) -> dict[str, Output]:
    outputs = {}
    for name, texts in given.items():
        where = f"{argument}.{name}"
        if isinstance(texts, str):
            expression = parser.parse(where, texts)
            outputs[name] = Output((expression,), matrix=False, float64=expression.term.op == "float64")
        elif texts is not None:
            expressions = tuple(parser.parse(f"{where}[{i}]", text) for i, text in enumerate(texts))
            outputs[name] = Output(expressions, matrix=True)
    return outputs


def _node_recipe(parser: Parser, argument: str, nodes: Nodes, pad: Pad | None) -> NodeRecipe:
    outputs = _outputs(parser, argument, {"x": nodes.x, "pos": nodes.pos})
    extra = _outputs(parser, f"{argument}.extra", nodes.extra)
    if taken := extra.keys() & {"x", "pos"}:
        raise ValueError(f'{argument}.extra: the tensor name "{min(taken)}" is taken. Choose another.')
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
            extra = _outputs(parser, f"{argument}.extra", edges.extra)
            yield Relation(
                argument, ends[0], name or "to", ends[1], edges, tuple(index), cut, tuple(attr), extra
            )


def _weighting(parser: Parser, settings: Reweight) -> Weighting:
    flattened = (parser.parse("reweight.flatten", text) for text in settings.flatten)
    base = None if settings.base is None else parser.parse("reweight.base", settings.base)
    return Weighting((parser.parse("reweight.by", settings.by), *flattened), base, settings)
