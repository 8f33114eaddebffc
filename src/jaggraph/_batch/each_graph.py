"""Runs functions on each graph of a batch, as a PyG data set runs its `transform`."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch_geometric.data.data import BaseData

from jaggraph._batch import graphs
from jaggraph._settings.user_functions import Function


def on_each_graph(batch: Any, functions: Sequence[Function], argument: str) -> Any:
    """What `Batch.from_data_list` gives for the functions' results. `argument` is what errors call them.

    If a result is a tuple or dict of graphs, as from `RandomLinkSplit`, this is a list or dict of batches.
    """
    if not batch.num_graphs:
        return batch
    entries = batch["entry"].tolist() if "entry" in batch else [None] * batch.num_graphs
    of_the_batch = graphs.adopt_added(batch)
    separate = zip(graphs.separate(batch), entries, strict=True)
    results = [transformed(graph, functions, argument, entry) for graph, entry in separate]
    collated = _collate(results, argument)
    if of_the_batch:
        apply_to_collection(collated, BaseData, _put_back, of_the_batch)
    return collated


def _put_back(batch: Any, attributes: Mapping[tuple[Any, str], Any]) -> None:
    """Gives the new batch what `augment` had added to the old one as a whole, such as an angle."""
    for (key, name), value in attributes.items():
        store = batch.stores[0] if key is None else batch[key]
        store.setdefault(name, value)


def transformed(graph: Any, functions: Sequence[Function], argument: str, entry: int | None) -> Any:
    for function in functions:
        graph = _call(function, graph, argument, entry)
    return graph


def _call(function: Function, graph: Any, argument: str, entry: int | None) -> Any:
    try:
        result = function(graph)
    except Exception as error:
        error.add_note(f"{argument} was given the graph of entry {entry}: {graph}.")
        if argument == "augment":
            error.add_note("augment runs before the edges are searched for, and graph_transform after that.")
        raise
    if not _has_only_graphs(result):
        raise ValueError(
            f"{argument} must return a Data or HeteroData, or a tuple or dict of them, but for entry {entry} "
            f"it returned {type(result).__name__}. For a batch of another kind, use batch_transform."
        )
    return result


def _has_only_graphs(result: Any) -> bool:
    if isinstance(result, BaseData):
        return True
    if isinstance(result, Mapping):
        result = list(result.values())
    return isinstance(result, list | tuple) and len(result) > 0 and all(map(_has_only_graphs, result))


def _collate(results: list[Any], argument: str) -> Any:
    forms = [_form(result) for result in results]
    for form in forms:
        # PyG goes by the first graph, and would drop without a word what only later ones have.
        if form != forms[0]:
            raise ValueError(
                f"{argument} must give every graph the same attributes, but only some have "
                f"{min(form ^ forms[0])}."
            )
    first = results[0]
    if isinstance(first, BaseData):
        return graphs.collate(results)
    if isinstance(first, Mapping):
        return {key: _collate([result[key] for result in results], argument) for key in first}
    return [_collate(list(parts), argument) for parts in zip(*results, strict=True)]


def _form(result: Any) -> set[str]:
    """The names of a result's parts, as errors show them."""
    if isinstance(result, BaseData):
        return graphs.attribute_names(result)
    keys = result if isinstance(result, Mapping) else range(len(result))
    return {f"the item {key!r}" for key in keys}
