"""Refuses splits that would share events, as when `val` lies in the folder that `train` names.

Splits may share files only if their cuts keep the events apart, and a scan checks that they do.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np

from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, Reader, file_readers
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._formats import event_files
from jaggraph._offsets import Array
from jaggraph._settings.options import Groups, Sources
from jaggraph._settings.recipe import Recipe
from jaggraph._settings.tables import identity
from jaggraph._splits.split import Split
from jaggraph._workers import Team


def refuse_overlap(
    dataset: Dataset,
    sources: Sources,
    opened: Mapping[str, Dataset],
    recipe: Recipe,
    storage_options: Mapping[str, Any] | None,
) -> list[tuple[str, str]]:
    """Compares one source's files with those of the other `sources`, some of which are `opened`.

    Two splits may have all the same files, as when a pipeline is tried out, unless both have cuts of their
    own that are meant to part them. This gives the pairs of splits that only their cuts can keep apart.
    """
    origin = dataset.argument
    parted_by_cuts = []
    for other, groups in sources.items():
        if other == origin or "predict" in (origin, other) or isinstance(groups, float):
            continue
        shared = _shared(dataset, other, groups, opened.get(other), storage_options)
        if shared is None:
            continue
        for pair in product(_splits_of(origin, sources), _splits_of(other, sources)):
            cuts = [recipe.for_split(split).cut for split in pair]
            have_same_cut = len({cut.term.digest if cut else None for cut in cuts}) == 1
            both_have_own_cuts = all(split in recipe.split_cuts for split in pair)
            if shared.is_whole and (have_same_cut or not both_have_own_cuts):
                _warn_of_same_files(pair)
                continue
            if have_same_cut or shared.is_virtual:
                raise DataError(
                    f"{origin} and {other} share {len(shared.names)} of their files, such as "
                    f"{shared.names[0]}, so the same events would be in both. A folder also means the "
                    f"folders inside it. Give them different files, or cuts that exclude each other, "
                    f'as in cut={{"{origin}": ..., "{other}": ...}}.'
                )
            parted_by_cuts.append(pair)
    return parted_by_cuts


def _warn_of_same_files(pair: tuple[str, str]) -> None:
    if "train" not in pair:
        return
    (split,) = set(pair) - {"train"}
    warnings.warn(
        f"{split} has the same files as train, so it has events that the model is trained on. To hold out a "
        f'tenth, write {split}=0.1. Or give both a cut, as in cut={{"train": ..., "{split}": ...}}.',
        stacklevel=1,
    )


class _Shared(NamedTuple):
    """The files or arrays that two sources share.

    Attributes:
        is_whole: They have no others.
        is_virtual: A file that one of them has is only the source of a virtual file.
    """

    names: list[str]
    is_whole: bool
    is_virtual: bool = False


def _shared(
    dataset: Dataset,
    other: str,
    groups: Groups,
    opened: Dataset | None,
    storage_options: Mapping[str, Any] | None,
) -> _Shared | None:
    our_files = list(_files(dataset))
    if not our_files:
        arrays = {identity(reader.base.events) for reader in dataset.readers}  # type: ignore[attr-defined]
        theirs = set(map(identity, chain(*groups.values())))
        return _Shared([dataset.readers[0].name], arrays == theirs) if arrays & theirs else None
    trees: dict[Any, set[str | None]] = {}
    other_files = _listed(other, groups, storage_options) if opened is None else _files(opened)
    for file in other_files:
        trees.setdefault(file.place, set()).add(file.tree)
    # A source that names no tree may read any.
    shared = [file for file in our_files if trees.get(file.place, set()) & {None, file.tree}]
    if not shared:
        return None
    named = _named_places(dataset)
    named_by_both = named if opened is None else named & _named_places(opened)
    is_whole = trees.keys() in (named, {file.place for file in our_files})
    is_virtual = not is_whole and any(file.place not in named_by_both for file in shared)
    return _Shared([file.name for file in shared], is_whole, is_virtual)


def _named_places(dataset: Dataset) -> set[Any]:
    return {reader.file.place for reader in file_readers(dataset.readers)}


def _splits_of(origin: str, sources: Sources) -> list[str]:
    """The splits whose rows come from the files of `origin`."""
    fractions = [name for name, source in sources.items() if isinstance(source, float)]
    return [origin, *fractions] if origin == "train" else [origin]


def has_files_of(dataset: Dataset, storage_options: Mapping[str, Any] | None, source: Any) -> bool:
    """Whether `dataset` has a file that `source` names, as hyperparameters have it. `None` may name any."""
    if source is None:
        return True
    groups = source.values() if isinstance(source, Mapping) else [source]
    items = [item for group in groups for item in ([group] if isinstance(group, str) else group)]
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


_SUBENTRY_BITS = 26  # An event is numbered by its row, and in these last bits by its place in the row.


def refuse_shared_rows(first: Split, second: Split, team: Team) -> None:
    """Reads the columns of the two cuts in the files that both splits have. A `team` must call together."""
    pairs = list(_same_files(first, second))
    if not pairs:
        return
    name = f"Comparing {first.name} and {second.name}"
    second_key = second.scan_key(name, second.program.counting(()))
    depends_on = None if second_key is None else [second_key]
    table = first.scan(
        name, first.program.counting(()), partial(_shared_events, first, second), team, depends_on, pairs
    )

    counts, first_rows = table.T
    if counts.any():
        example = int(np.flatnonzero(counts)[0])
        file, _ = pairs[example]
        raise DataError(
            f"{first.name} and {second.name} share {counts.sum():,} event(s) that pass the cuts of both, "
            f"such as row {first_rows[example]} of {first.dataset.readers[file].name}. A folder also means "
            "the folders inside it. Name the files apart, or give the splits cuts that no event passes both "
            "of."
        )


def _same_files(first: Split, second: Split) -> Iterator[tuple[int, int]]:
    """The numbers that each shared file has in the two splits."""
    theirs: dict[Any, list[int]] = {}
    for file, reader in enumerate(second.dataset.readers):
        theirs.setdefault(_place(reader), []).append(file)
    for file, reader in enumerate(first.dataset.readers):
        for other in theirs.get(_place(reader), ()):
            if reader.rows.sum() != second.dataset.readers[other].rows.sum():
                raise DataError(
                    f"{first.name} and {second.name} both read {reader.name}, but make other events of its "
                    "rows, so nothing shows that their cuts part them. Give both the same Source."
                )
            yield file, other


def _place(reader: Reader) -> Any:
    base: Any = reader.base
    return (base.file.place, base.tree) if isinstance(base, FileReader) else identity(base.events)


def _shared_events(first: Split, second: Split, files: tuple[int, int]) -> Array:
    """One row: how many events of a file are in both splits, and the row of the first of them."""
    shared = np.intersect1d(_event_ids(first, files[0]), _event_ids(second, files[1]), assume_unique=True)
    first_row = shared[0] >> _SUBENTRY_BITS if len(shared) else 0
    return np.array([[len(shared), first_row]], np.int64)


def _event_ids(split: Split, file: int) -> Array:
    program = split.program.counting(())
    ids = [np.empty(0, np.int64)]
    for _, flat in split.flats(split.dataset.row_groups(file), program):
        rows = flat.event["entry"] - split.dataset.file_start[file]
        ids.append((rows << _SUBENTRY_BITS) + flat.event.get("subentry", 0))
    return np.concatenate(ids)
