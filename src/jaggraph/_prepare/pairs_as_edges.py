"""Words the remedy for a tensor of pairs among a node's tensors: the same expression, as that of edges.

`id[:, None] == parent[None, :]` becomes `target(id) == source(parent)`.
"""

from dataclasses import replace

from jaggraph._expressions.functions import FUNCTIONS
from jaggraph._expressions.shapes import EVERYTHING
from jaggraph._expressions.terms import Expression, Kind, Term, Trait
from jaggraph._expressions.writing import whole_text
from jaggraph._prepare.program import Program

_EXAMPLE = "target(a) == source(b)"
_MOST_PARTS = 200  # of an expression that is written out


class _NoEdgeForm(Exception):
    """The expression does something to its pairs that an edge cannot do by itself."""


def second_axis(term: Term) -> Term | None:
    """The `b` of a part `b[None, :]`, if there is one."""
    if _adds_axis(term, Trait.LITERAL_INDEX):
        return term.args[0]
    with_pairs = (
        arg for arg in term.args if any(_adds_axis(part, Trait.LITERAL_INDEX) for part in arg.parts)
    )
    first = next(with_pairs, None)
    return None if first is None else second_axis(first)


def _adds_axis(term: Term, trait: Trait) -> bool:
    """Whether it is `b[None, :]` for `LITERAL_INDEX`, or `a[:, None]` for `INNER_INDEX`."""
    if not term.has(trait) or not term.value or term.value[0] is not None:
        return False
    return all(part is Ellipsis or part == EVERYTHING for part in term.value[1:])


def as_edges(program: Program, expression: Expression, source: str | None) -> str:
    """How to get the pairs of a node's `expression`, whose second axis is the collection `source`.

    `source` is `None` if those items are no collection yet.
    """
    recipe = program.recipe
    target, tensor = next(
        (
            (name, tensor)
            for name, nodes in recipe.nodes.items()
            for tensor, output in nodes.outputs.items()
            if expression in output.expressions
        ),
        (None, "pairs"),
    )
    if tensor in ("x", "pos"):
        tensor = "pairs"
    try:
        text = whole_text(_of_edges(program, expression.term))
        lead = "For a value for each pair of nodes, set pad, and write it as edges in its place:"
    except _NoEdgeForm:
        text = _EXAMPLE
        lead = "For a value for each pair of nodes, set pad, and write a[:, None] == b[None, :] as edges:"

    settings: dict[str, object] = {"extra": {tensor: text}}
    if source is None or target is None:
        settings = {"source": "SECOND", "target": "FIRST", **settings}
        return f"{lead} edges={settings}, where FIRST and SECOND are the names of two collections of nodes"
    settings = ({"loop": True} if source == target else {"source": source}) | settings
    if not recipe.named:
        return f'{lead} edges={settings}. It is then batch["{tensor}"]'
    stored_as = tensor if source == target else f"{tensor}_{source}"
    return f'{lead} edges={settings | {"target": target}}. It is then batch["{target}"]["{stored_as}"]'


def _of_edges(program: Program, term: Term) -> Term:
    if len(term.parts) > _MOST_PARTS:
        raise _NoEdgeForm
    if _adds_axis(term, Trait.LITERAL_INDEX):
        return _at_end("source", term.args[0])
    if _adds_axis(term, Trait.INNER_INDEX):
        return _at_end("target", term.args[0])
    if second_axis(term) is None and not any(_adds_axis(part, Trait.INNER_INDEX) for part in term.parts):
        # Beside pairs, a value for each node goes with their first axis.
        return _at_end("target", term) if program.term_type(term).has_nodes else term
    keeps_pairs = term.kind is Kind.REDUCER and term.axis == -1 and len(program.term_type(term).sizes) >= 2
    if not (term.elementwise or keeps_pairs):
        raise _NoEdgeForm
    return replace(term, args=tuple(_of_edges(program, arg) for arg in term.args))


def _at_end(end: str, of_nodes: Term) -> Term:
    return Term(end, FUNCTIONS[end], (of_nodes,), None, of_nodes.depth + 1)
