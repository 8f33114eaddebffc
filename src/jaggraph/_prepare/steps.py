"""The three steps from a chunk of rows to events that are ready to batch: `explode`, `cut` and `tensors`."""

from dataclasses import replace

import numpy as np

from jaggraph._errors import DataError
from jaggraph._expressions.evaluator import Evaluator, kept_path, only
from jaggraph._expressions.indexing import passing
from jaggraph._expressions.lists import emptied, ranges
from jaggraph._expressions.program import Program
from jaggraph._prepare.edges import carried_to_edges
from jaggraph._prepare.fitted import Fitted
from jaggraph._prepare.flat import Flat, Ragged
from jaggraph._prepare.nodes import Kept, kept_nodes
from jaggraph._prepare.tensors import event_values, node_array, node_values, to_array
from jaggraph._recipe.recipe import expressions_of
from jaggraph._sources.column import Array, Chunk, Unusable


def explode(program: Program, chunk: Chunk) -> Chunk:
    """Makes each item of the lists that `explode` names an event. The other columns stay as they are."""
    if program.event_lists is None:
        return chunk
    lists = {path: emptied(column) for path, column in chunk.columns.items() if program.explodes(path)}
    counts = lists[program.event_lists].levels[0].counts
    for path, column in lists.items():
        if len(wrong := np.flatnonzero(column.levels[0].counts != counts)):
            raise DataError(
                f'explode: in {chunk.place(Unusable("", wrong[0]))}, "{".".join(program.event_lists)}" has '
                f'{counts[wrong[0]]} items but "{".".join(path)}" has {column.levels[0].counts[wrong[0]]}. '
                "Name only lists that are equally long."
            )
    rows = replace(chunk, columns={path: chunk.columns[path] for path in chunk.columns.keys() - lists.keys()})
    rows, sizes = (rows, counts) if counts.all() else (only(rows, counts > 0), counts[counts > 0])
    return replace(
        rows,
        entry=rows.entry.repeat(sizes),
        row=np.arange(len(sizes)).repeat(sizes),
        subentry=ranges(np.zeros_like(counts), lists[program.event_lists].levels[0].offsets),
        event_columns={path: column.below() for path, column in lists.items()},
    )


def passes_cut(program: Program, chunk: Chunk) -> Array:
    """Which events pass the cut."""
    if program.recipe.cut is None:
        return np.ones(len(chunk.entry), bool)
    return passing(program.evaluator(chunk).per_event(program.recipe.cut))


def cut(program: Program, chunk: Chunk, chosen: Array | None = None) -> Chunk:
    """The events that pass the cut, among those marked in `chosen`."""
    keep = passes_cut(program, chunk) if chosen is None else passes_cut(program, chunk) & chosen
    return chunk if keep.all() else only(chunk, keep)


def tensors(program: Program, chunk: Chunk, fitted: Fitted, salt: int | None = 0) -> Flat:
    """The events' arrays. `salt` decides which nodes `keep="random"` keeps; with `None`, all."""
    recipe = program.recipe
    evaluator, kept = _with_nodes_chosen(program, chunk, salt)
    nodes = {}
    for name, own in kept.items():
        arrays = {}
        for tensor, output in recipe.nodes[name].outputs.items():
            scale = fitted.scales.get(name) if tensor == "x" else None
            arrays[tensor] = node_array(program, evaluator, output, own, scale)
        nodes[name] = Ragged(own.offsets, arrays)
    event = {
        name: to_array(program, evaluator, output, event_values(evaluator, output.expressions))
        for name, output in recipe.event.items()
    }
    if recipe.weighting and fitted.weights:
        event["weight"] = fitted.weights.of_events(evaluator, recipe.weighting)
    event["entry"] = chunk.entry
    if chunk.subentry is not None:
        event["subentry"] = chunk.subentry
    return Flat(event, nodes, carried_to_edges(program, evaluator, kept))


def node_counts(program: Program, chunk: Chunk) -> Array:
    """What each event counts for under a node budget: its nodes in all collections, and at least 1."""
    evaluator, total = program.evaluator(chunk), np.zeros(len(chunk.entry), np.int64)
    for name, nodes in program.recipe.nodes.items():
        counts = np.diff(kept_nodes(program, evaluator, name, cut_only=True).offsets)
        total += counts if nodes.limit is None else np.minimum(counts, nodes.limit)
    return np.maximum(total, 1)


def measure(program: Program, chunk: Chunk) -> None:
    """Computes every tensor's values and keeps none.

    That finds the sizes that the schema does not give, and shows lists that differ in length.
    """
    evaluator, kept = _with_nodes_chosen(program, chunk, 0)
    for name, own in kept.items():
        node_values(evaluator, list(expressions_of(program.recipe.nodes[name].outputs)), own)
    event_values(evaluator, expressions_of(program.recipe.event))
    carried_to_edges(program, evaluator, kept)


def _with_nodes_chosen(program: Program, chunk: Chunk, salt: int | None) -> tuple[Evaluator, dict[str, Kept]]:
    """The nodes that each collection keeps, and an evaluator in which `reindex` can look them up."""
    recipe, evaluator = (
        program.recipe,
        program.evaluator(replace(chunk, event_columns=dict(chunk.event_columns))),
    )
    kept = {name: kept_nodes(program, evaluator, name, salt) for name in recipe.nodes}
    for name in recipe.reindexed:
        evaluator.chunk.event_columns[kept_path(name)] = kept[recipe.collection(name)].numbers()
    return evaluator, kept
