"""Binds the expressions of `Edges`, which have a value for each edge.

Edges are found after the shuffle, when the columns are gone. So an expression is cut in two. Its inputs,
such as `source(pt)`, are computed with the tensors and travel with the event. The steps above the inputs
are computed once the edges are known.
"""

from jaggraph._expressions.binding import Binder, as_list, bound, is_elementwise
from jaggraph._expressions.types import Axis, Domain, Step, Type, Untypable
from jaggraph._recipe.expression import ENDS, Term
from jaggraph._recipe.recipe import Relation

_EDGES = Axis("the edges")


class EdgeBinder:
    """Binds the terms of one relation. `inner_nodes` has the collections whose nodes are an inner axis.

    Attributes:
        inputs: The steps "input". The value of each says what it is computed for: the nodes of the "source"
            or of the "target", or each stored "edge".
    """

    def __init__(self, binder: Binder, relation: Relation, inner_nodes: set[str]) -> None:
        self._binder, self._relation, self._inner_nodes = binder, relation, inner_nodes
        self._steps: dict[Term, Step] = {}
        self.inputs: list[Step] = []

    def bind(self, term: Term) -> Step:
        if term in self._steps:
            self._steps[term].shared = True
        else:
            self._steps[term] = self._bind(term)
        return self._steps[term]

    def _bind(self, term: Term) -> Step:
        if term.op in ENDS:
            if term.args[0].uses(*ENDS):
                raise Untypable("source and target take an expression of nodes, not one of edges")
            step = self._binder.bind(term.args[0])
            inner = getattr(self._relation, term.op) in self._inner_nodes
            return self._input(as_list(step) if inner else step, term, term.op)
        if not term.uses(*ENDS):
            step = self._binder.bind(term)
            if step.type.has_nodes and not self._relation.index:
                raise Untypable(
                    "it has a list where a value for each edge is needed. For a node's value, say at which "
                    "end, as in source(a) or target(a). Only edges that index reads can have a list of their "
                    "own"
                )
            # An event's value is carried by the nodes.
            return self._input(step, term, "edge" if step.type.has_nodes else "target")
        step = bound(term, [self.bind(arg) for arg in term.args])
        within_edges = is_elementwise(term) or step.op in ("reduce", "item", "slice", "new_axis")
        if not within_edges or step.type.axes[:1] != (_EDGES,):
            raise Untypable(
                "an edge's expression works on each edge by itself. Move reducers and subscripts inside, as "
                "in source(a / sum(a)); on inner axes, use axis=-1 and [:, 0]"
            )
        return step

    def _input(self, step: Step, term: Term, place: str) -> Step:
        if step.type.domain == Domain.CONSTANT:
            return step
        if step.type.kind == "text":
            raise Untypable("text cannot travel to the edges. Use code or hash inside, as in source(hash(a))")
        axes = (_EDGES, *step.type.axes[step.type.has_nodes :])
        self.inputs.append(Step("input", (step,), place, Type(step.type.kind, Domain.EDGE, axes), term))
        return self.inputs[-1]
