"""Batches outside an epoch: of an awkward array, without the files, and of chosen rows of a split."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from jaggraph._batch.assembly import Assembly, assemble, one_batch
from jaggraph._dataset.chunks import ChunkReader
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.schema import Leaf, saved_leaf
from jaggraph._dataset.user_arrays import as_awkward, user_array
from jaggraph._errors import DataError
from jaggraph._expressions.terms import ENTRY, Path
from jaggraph._formats import open_dataset
from jaggraph._hashing import NODES, derived
from jaggraph._offsets import Array, ranges
from jaggraph._prepare.binding import bind
from jaggraph._prepare.exploding import explode
from jaggraph._prepare.flat import Flat, Pool
from jaggraph._prepare.nodes import EVALUATION
from jaggraph._prepare.pipeline import prepare
from jaggraph._prepare.program import Fitted, Program
from jaggraph._settings.public import plain
from jaggraph._settings.user_functions import BatchFunctions
from jaggraph._splits.catalog import Catalog
from jaggraph._splits.known_types import (
    KnownTypes,
    fixed_lengths,
    merged,
    nothing_known,
    take_sizes,
    typed,
    types_of,
)
from jaggraph._splits.split import Split

_ARRAY_NAME = "events"  # what errors call the array
_MOST_FORMS = 64  # of arrays, for which programs are kept


class _ArrayReader(ChunkReader):
    """Reads one array, whose columns that have no type get the one they had in the files."""

    def __init__(
        self, dataset: Dataset, changes: ak.Array | None, catalog: Catalog, known: KnownTypes
    ) -> None:
        stand_ins = {}
        for path in catalog.recipe.optional_columns():
            name = ".".join(path)
            if name in known["inputs"] and not dataset.has(path):
                stand_ins[path] = saved_leaf(name, known["inputs"][name])
        super().__init__(dataset, None, catalog.wanted(), changes, stand_ins)
        self._known = known

    def declare(self, path: Path) -> Leaf:
        self.types[path] = typed(super().declare(path), ".".join(path), self._known)
        return self.types[path]


class Server:
    """Serves one data module. Binding a recipe takes longer than running it, so programs are kept by form."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._saved = self._known = nothing_known()
        self._known_from: str | None = None
        self._bound: dict[str, tuple[Program, ChunkReader]] = {}
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_bound": {}}

    def known_types(self) -> KnownTypes:
        """What the checkpoint and the open files tell. This opens none. The training files count most."""
        split = next(iter(self._catalog.open_splits()), None)
        if split is not None and split.name != self._known_from:
            of_files = types_of(split, self._catalog.recipe)
            self._known = (
                merged(self._saved, of_files) if split.name == "train" else merged(of_files, self._saved)
            )
            self._known_from = split.name
            self._bound = {}
        return self._known

    def restore(self, saved: KnownTypes | None) -> None:
        """Takes over the types in a checkpoint, if it has any."""
        if saved is not None and saved["explode"] == list(self._catalog.recipe.explode):
            self._saved = self._known = copy.deepcopy(saved)
            self._known_from = None
            self._bound = {}

    def to_batch(self, events: Any, functions: BatchFunctions) -> Any:
        if not isinstance(events, ak.Array):
            events = as_awkward(events, _ARRAY_NAME, self._catalog.wanted())
        fitted = self._catalog.statistics.fitted(predicting=True)
        known = self.known_types()
        changes = self._transformed(events)

        form = events.layout.form.to_json()
        if changes is not None:
            form += changes.layout.form.to_json()
        bound = self._bound.get(form)
        if bound is None:
            if len(self._bound) >= _MOST_FORMS:
                self._bound = {}
            bound = self._bound[form] = self._bind(self._no_rows_of(events), changes, known)
        shared_program, reader = bound

        # Sizes that these events show must not hold for the next call, or for another thread's.
        program = copy.copy(shared_program)
        program.sizes = copy.deepcopy(program.sizes)
        program.results = dict(program.results)
        chunk = reader.chunk(events, changes, program.paths, np.arange(len(events)))
        return one_batch([chunk], program, fitted, Assembly(functions))

    def _transformed(self, events: ak.Array) -> ak.Array | None:
        """What `transform` changes, if there is one."""
        transform = self._catalog.transform
        if transform is None:
            return None
        dataset = self._no_rows_of(events)
        leaves = [dataset.common(path) for path in transform.inputs(dataset, self._catalog.wanted())]
        return transform.changes(user_array(events, leaves), np.arange(len(events)), _ARRAY_NAME)

    def _no_rows_of(self, events: ak.Array) -> Dataset:
        """A dataset of the same form. A program bound to it keeps none of the caller's memory alive."""
        none = ak.Array(events.layout.form.length_zero_array())
        return open_dataset(_ARRAY_NAME, {None: [none]}, self._catalog.wanted(), array_name=_ARRAY_NAME)

    def _bind(
        self, dataset: Dataset, changes: ak.Array | None, known: KnownTypes
    ) -> tuple[Program, ChunkReader]:
        reader = _ArrayReader(dataset, changes, self._catalog, known)
        # The model was trained on values that were rounded alike.
        recipe = replace(self._catalog.recipe.for_split("predict"), checks_rounding=False)
        program = bind(
            recipe, reader, may_lack_targets=True, may_lack_definitions=True, lengths=fixed_lengths(known)
        )
        list(prepare(program.no_rows(), program, Fitted()))  # to find the sizes that it needs
        take_sizes(program, known)
        if not self._warned.issuperset(program.absent):
            self._warned.update(program.absent)
            warnings.warn(
                f"to_batch: events lack the columns of {', '.join(program.absent)}, so the batch has no such "
                "tensor. That is fine if the model does not need it to predict. This is said only once.",
                stacklevel=1,
            )
        return program, reader


def batch_of_entries(
    catalog: Catalog, name: str, entries: Any, seed: int, functions: BatchFunctions, count: int | None = None
) -> Any:
    """The events of the rows numbered `entries`, in that order and unaugmented. `seed` is the loader's.

    With a `count`, the entries are those of `first_entries`, and only so many events are taken.
    """
    split = catalog.split(name)
    wanted = _checked(split, entries)
    chunks = list(split.rows_at(np.unique(wanted)))
    fitted = catalog.statistics.fitted(predicting=name == "predict")
    salt = derived(seed, NODES, 0) if name == "train" else EVALUATION  # as in the first pass
    flats = (flat for chunk in chunks for flat in prepare(chunk, split.program, fitted, salt))
    pool = Pool(flats if count is None else _up_to(flats, count))
    # With `explode`, a row has any number of events.
    starts = pool.values("entry").searchsorted(wanted, "left")
    counts = pool.values("entry").searchsorted(wanted, "right") - starts
    if not counts.all():
        entry = wanted[counts == 0][0]
        if any(entry in ak.to_numpy(explode(chunk, split.program)[ENTRY]) for chunk in chunks):
            raise ValueError(f"entries: entry {entry} does not pass {split.recipe.cut}, so no batch has it.")
        raise ValueError(f"entries: entry {entry} has no event, as its lists of explode are empty.")
    flat = pool.take(ranges(starts, counts)[:count])
    return assemble(flat, split.program, Assembly(replace(functions, augment=())))


def _up_to(flats: Iterable[Flat], count: int) -> Iterator[Flat]:
    """The first flats, until they have `count` events."""
    for flat in flats:
        yield flat
        count -= len(flat)
        if count <= 0:
            return


def first_entries(split: Split, count: int) -> Array:
    """The rows of the split's first `count` events, or of all if it has fewer."""
    with closing(split.flats(range(len(split.dataset)), split.program)) as numbered:
        entries = [flat.event["entry"] for flat in _up_to((flat for _, flat in numbered), count)]
    if not entries:
        raise DataError(f"{split.name} has no events. Check its files and any cut.")
    return np.unique(np.concatenate(entries)[:count])


def _checked(split: Split, entries: Any) -> Array:
    numbers = entries.tolist() if hasattr(entries, "tolist") else plain(entries)
    if not isinstance(numbers, list) or not numbers or any(type(number) is not int for number in numbers):
        raise ValueError("entries must be a list of one or more integers, such as a batch's entry.")
    total = int(split.dataset.first[-1])
    if outside := [number for number in numbers if not 0 <= number < total]:
        raise ValueError(
            f"entries: there is no entry {outside[0]}. The files of {split.name} have {total} rows, numbered "
            "from 0."
        )
    if split.share:
        for other in sorted({"train", "val", "test"} - {split.name}):
            share = replace(split.share, split=other)
            if of_other := [number for number in numbers if share.count(number, number + 1)]:
                raise ValueError(
                    f"entries: entry {of_other[0]} belongs to {other}, not to {split.name}. Use "
                    f'preview("{other}", entries=...).'
                )
    return np.array(numbers, np.int64)
