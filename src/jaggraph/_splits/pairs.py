"""Refuses a tensor of pairs, such as `a[:, None] == b[None, :]`, whose second axis is nodes that move.

A cut, a sort, a limit and padding in front move only a tensor's first axis. The second would keep the file's
order, and so name other nodes than the batch has at those places.
"""

import numpy as np

from jaggraph._errors import DataError
from jaggraph._expressions.terms import Expression, Trait
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.pairs_as_edges import as_edges
from jaggraph._prepare.program import Program
from jaggraph._settings.recipe import Recipe, expressions_of

# After so many events in which an axis is as long as a collection, it is taken to be that collection.
_ENOUGH_EVENTS = 1000


class PairCheck:
    """Compares the inner axes of tensors with the numbers of nodes, in the first events of a split."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._events = 0
        recipe = program.recipe
        self._candidates = [
            (expression, collection)
            for nodes in recipe.nodes.values()
            for expression in expressions_of(nodes.outputs)
            for collection in recipe.nodes
            if _moves_nodes(recipe, collection) and self._may_pair(expression, collection)
        ]
        self._lengths: dict[str, set[int]] = {collection: set() for _, collection in self._candidates}

    def _may_pair(self, expression: Expression, collection: str) -> bool:
        """Whether a list becomes an inner axis, as in `b[None, :]`, and its type lets it be the nodes."""
        program = self._program
        nodes_vary = program.term_type(program.node_lists[collection]).length is None
        for term in expression.term.parts_with(Trait.LITERAL_INDEX):
            is_fixed = program.term_type(term.args[0]).length is not None
            if term.value[0] is None and not (is_fixed and nodes_vary):
                return bool(program.results[expression].sizes)
        return False

    @property
    def wants_events(self) -> bool:
        undecided = any(len(lengths) < 2 for lengths in self._lengths.values())
        return undecided and self._events < _ENOUGH_EVENTS

    def note(self, flat: Flat) -> None:
        """Takes in events that were prepared `with_places`."""
        self._events += len(flat)
        for collection, lengths in self._lengths.items():
            stored = flat.stored_counts[collection]
            lengths.update(np.unique(stored[stored > 0]).tolist())

    def finish(self, file: str) -> None:
        """Raises if an inner axis was as long as some nodes that move, in every event that has any."""
        recipe = self._program.recipe
        for expression, collection in self._candidates:
            if len(self._lengths[collection]) != 1:
                continue
            (length,) = self._lengths[collection]
            is_as_long = length in self._program.results[expression].sizes
            if is_as_long and _moves_nodes(recipe, collection, length):
                whose = f'the nodes of "{collection}"' if recipe.named else "the nodes"
                remedy = as_edges(self._program, expression, collection)
                raise DataError(
                    f"{expression} in {file}: it has a value for each pair of nodes, but cut, sort_by and "
                    'limit move only its first axis, as does side="left". The second would keep the order '
                    f"that {whose} have in the file. {remedy}. If the second axis is another list, write "
                    "reshape(b, [1, -1]) for b[None, :]."
                )


def _moves_nodes(recipe: Recipe, collection: str, length: int | None = None) -> bool:
    """Whether a collection's nodes may leave their places, in events that have `length` of them if known."""
    nodes = recipe.nodes[collection]
    pad = recipe.pads.get(collection)
    is_limited = nodes.limit is not None and (length is None or nodes.limit < length)
    return bool(nodes.cut or nodes.sort_by or is_limited or (pad and pad.side == "left"))
