"""Refuses splits that share some of their files, as when `val` lies in the folder that `train` names."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from jaggraph._errors import DataError
from jaggraph._recipe.options import Groups, Sources
from jaggraph._recipe.recipe import Recipe
from jaggraph._sources.dataset import Dataset
from jaggraph._sources.file import File
from jaggraph._sources.reader import file_readers
from jaggraph._tables.opening import event_files


def refuse_overlap(
    dataset: Dataset,
    sources: Sources,
    opened: Mapping[str, Dataset],
    recipe: Recipe,
    storage_options: Mapping[str, Any] | None,
) -> None:
    """Compares one split's files with those of the other `sources`, some of which are `opened`.

    Two splits may have all the same files, which nobody does by accident, or different cuts to part them.
    """
    name, own = dataset.argument, list(_files(dataset))
    for other, groups in sources.items() if own else ():
        cuts = {cut and cut.term.digest for cut in (recipe.for_split(each).cut for each in (name, other))}
        if other == name or "predict" in (name, other) or len(cuts) > 1 or isinstance(groups, float):
            continue
        trees: dict[Any, set[str | None]] = {}
        for file in _files(opened[other]) if other in opened else _listed(other, groups, storage_options):
            trees.setdefault(file.place, set()).add(file.tree)
        # A source that names no tree may read any.
        shared = [file for file in own if trees.get(file.place, set()) & {None, file.tree}]
        named = {each.file.place for each in file_readers(dataset.readers)}
        if shared and trees.keys() not in (named, {file.place for file in own}):
            raise DataError(
                f"{name} and {other} share {len(shared)} of their files, such as {shared[0].name}, so the "
                "same events would be in both. A folder also means the folders inside it. Name the files "
                "apart, or part their events with a cut for each split, as in "
                f'cut={{"{name}": ..., "{other}": ...}}.'
            )


def has_files_of(dataset: Dataset, storage_options: Mapping[str, Any] | None, source: Any) -> bool:
    """Whether `dataset` has a file that `source` names, as hyperparameters have it. `None` may name any."""
    if source is None:
        return True
    named = source.values() if isinstance(source, Mapping) else [source]
    items = [item for each in named for item in ([each] if isinstance(each, str) else each)]
    places = {file.place for file in _listed("train", {None: items}, storage_options)}
    return any(file.place in places for file in _files(dataset))


def _files(dataset: Dataset) -> Iterator[File]:
    """Each file with the tree that is read, and the files that a virtual one takes its values from."""
    for reader in file_readers(dataset.readers):
        yield from (replace(reader.file, tree=reader.tree), *reader.sources)


def _listed(name: str, groups: Groups, storage_options: Mapping[str, Any] | None) -> Iterator[File]:
    """A split that is not in use may be on another machine. One that is in use reports that itself."""
    for item in chain(*groups.values()):
        with suppress(DataError):
            yield from event_files(name, [item], storage_options)
